#include "ir/traits.h"

#include <algorithm>
#include <cmath>
#include <sstream>
#include <unordered_map>

#include "ir/program.h"
#include "rules/shape_rules.h"

namespace polytrace::ir {
namespace {

constexpr Traits kPlain = kIgnoresLayout | kCapturable;

// What the schema, PyTorch's tags and the shape rules do not tell. A name without an overload
// stands for all of them and for the form that works in place. The default namespace is `aten`.
struct Row {
  Traits gains;
  Traits loses;
  const char* operators;
};

constexpr auto kTable = std::to_array<Row>({
    {kPlain | kFused, kBarrier,
     "polytrace::add_layer_norm polytrace::attention polytrace::conv2d polytrace::fp8_linear "
     "polytrace::geglu polytrace::group_norm polytrace::group_norm_affine polytrace::layer_norm "
     "polytrace::linear polytrace::all_gather_and_add polytrace::conv3d polytrace::pointwise "
     "polytrace::normalize polytrace::rms_norm polytrace::rotary"},
    {kPlain, kBarrier, "polytrace::dense_rows polytrace::autocast"},
    {kCommunicates | kIgnoresLayout | kElementwise, kBarrier | kCapturable,
     "polytrace::all_gather polytrace::all_gather_and_add polytrace::compare_ranks"},
    // These reinterpret memory. `as_strided` may also read beyond what a capture copies in.
    {0, kIgnoresLayout, "view_as_real view_as_complex view.dtype empty_strided new_empty_strided"},
    {0, kPlain, "as_strided"},
    // Of several values for one index, the last in memory wins.
    {0, kIgnoresLayout, "index_put _index_put_impl"},
    // Its dropout acts on weights of its own.
    {kIgnoresLayout, 0, "scaled_dot_product_attention"},
    {kElementwise | kNeverFails, 0, "to _to_copy type_as contiguous clone reshape flatten"},
    {kElementwise, 0,
     "cat stack repeat pad constant_pad_nd copy where rsub clamp upsample_nearest2d max_pool2d"},
    {kSteep, 0,
     "reciprocal log log2 log10 logit sqrt rsqrt pow sign sgn round floor ceil trunc frac fmod "
     "remainder floor_divide heaviside atan2 threshold eq ne lt le gt ge"},
    {kSteepInDivisor, 0, "div divide true_divide"},
    {kCommutes, 0, "add.Tensor mul.Tensor multiply.Tensor"},
    {kReadsMetadata, 0,
     "can_cast promote_types result_type is_same_size size sym_size numel sym_numel dim is_complex "
     "is_floating_point is_signed is_conj is_neg is_inference is_distributed"},
    {kView, 0,
     "alias detach lift_fresh view _unsafe_view view_as squeeze unsqueeze permute transpose "
     "swapaxes "
     "swapdims mT t numpy_T movedim moveaxis expand broadcast_to expand_as unfold unflatten "
     "view_as_real view_as_complex real imag slice narrow select unbind split chunk "
     "split_with_sizes tensor_split"},
    {kView | kCopiesIfItMust, 0, "reshape reshape_as flatten"},
    {kSizedByValues, 0,
     "index where nonzero nonzero_numpy argwhere masked_select bincount _unique2 "
     "unique_consecutive "
     "repeat_interleave.Tensor repeat_interleave.self_Tensor "
     "tensor_split.tensor_indices_or_sections"},
    {kMayRefuse, 0,
     "index _unsafe_index index_select gather embedding one_hot index_put _index_put_impl "
     "index_add "
     "index_copy index_fill scatter scatter_add bucketize topk narrow_copy prelu _weight_norm "
     "_pad_circular reflection_pad1d reflection_pad2d reflection_pad3d instance_norm avg_pool3d "
     "masked_fill.Tensor masked_fill_.Tensor"},
});

bool is_aten(const c10::OperatorHandle& op) {
  return op.operator_name().name.starts_with("aten::");
}

Traits look_up(const c10::OperatorHandle& op) {
  static const auto* const rows = [] {
    auto* by_name = new std::unordered_multimap<std::string, const Row*>();
    for (const Row& row : kTable) {
      std::istringstream names(row.operators);
      for (std::string name; names >> name;)
        by_name->emplace(name.find("::") == std::string::npos ? "aten::" + name : name, &row);
    }
    return by_name;
  }();
  Traits traits = is_aten(op) ? 0 : kBarrier;
  if (rules::has_rule(op.schema())) traits |= kPlain;
  // Numbers are drawn in the order of memory.
  if (op.hasTag(at::Tag::nondeterministic_seeded)) traits = (traits | kDraws) & ~kIgnoresLayout;
  if (op.hasTag(at::Tag::pointwise)) traits |= kElementwise;

  std::string bare = op.operator_name().name;
  if (bare.ends_with('_')) bare.pop_back();
  for (const std::string& name : {bare, name_of(op)}) {
    for (auto [row, end] = rows->equal_range(name); row != end; ++row)
      traits = (traits | row->second->gains) & ~row->second->loses;
  }
  return traits;
}

Traits traits_of_operator(const c10::OperatorHandle& op) {
  // Others' operators come and go, so their handles may be reused.
  if (!is_aten(op)) return look_up(op);
  thread_local std::unordered_map<c10::OperatorHandle, Traits> known;
  const auto [entry, is_new] = known.try_emplace(op);
  if (is_new) entry->second = look_up(op);
  return entry->second;
}

bool is_whole(const c10::IValue& factor) {
  if (factor.isList()) return std::ranges::all_of(factor.toListRef(), is_whole);
  return !factor.isDouble() || factor.toDouble() == std::floor(factor.toDouble());
}

// PyTorch's kernels for the two layouts find a pixel's source in different ways: one of them takes
// a short cut where a fractional factor happens to keep or double a side, and is float32
// throughout. In PyTorch 2.11 they also antialias differently when the result is one pixel wide.
bool resamples_by_layout(const Program& program, const Node& node) {
  const std::string& name = node.op.operator_name().name;
  if (name.find("upsample_") == std::string::npos) return false;
  return name.ends_with("_aa") || program[node.arguments[0]].dtype == at::kDouble ||
         !std::ranges::all_of(node.arguments, is_whole, &Argument::constant);
}

// `where` and indexing count a mask's elements in only some of their uses.
bool has_fixed_sizes(const Program& program, const Node& node) {
  if (node.op.operator_name().name == "aten::where") return node.arguments.size() > 1;
  const Argument* indices = node.find("indices");
  return indices != nullptr && all_values({indices, 1}, [&](ValueId id) {
           return c10::elementSize(program.values[id].dtype) > 1;
         });
}

// A whole number may be divided by zero, a padding may reach past its input, and a size that is
// given for a result may be the wrong one.
bool may_refuse(const Program& program, const Node& node) {
  const std::string_view name = node.op.operator_name().name;
  const auto mentions = [&](std::string_view part) { return name.find(part) != name.npos; };
  if (mentions("div") || mentions("remainder") || mentions("fmod")) {
    const Argument* rounding = node.find("rounding_mode");
    if (mentions("div") && !mentions("floor") && (rounding == nullptr || rounding->is_none()))
      return false;
    return node.arguments[1].number().value_or(0) == 0 &&
           all_values(node.arguments, [&](ValueId id) {
             return c10::isIntegralType(program.values[id].dtype, /*includeBool=*/true);
           });
  }
  if (mentions("pad")) {
    const Argument* mode = node.find("mode");
    const std::string_view filling = mode == nullptr ? "constant" : mode->constant.toStringView();
    const c10::IValue& amounts = node.arguments[1].constant;
    return (filling != "constant" && filling != "replicate") || !amounts.isIntList() ||
           std::ranges::any_of(amounts.toListRef(),
                               [](const auto& amount) { return amount.toInt() < 0; });
  }
  if (name == "aten::linear") return !node["bias"].is_none() && program[node["bias"]].rank() != 1;
  return mentions("repeat_interleave") && !node["output_size"].is_none();
}

}  // namespace

bool normalizes_by_layout(const Program& program, const Node& node) {
  return is_aten(node.op) && node.op.operator_name().name.ends_with("group_norm") &&
         node["input"].value() != kNoValue &&
         (program[node["input"]].dtype == at::kDouble ||
          (node["weight"].is_none() && node["bias"].is_none()));
}

bool attends_unfused(const Program& program, const Node& node) {
  return node.op.operator_name().name == "aten::scaled_dot_product_attention" &&
         std::ranges::any_of(std::span(node.arguments).first(3), [&](const Argument& rows) {
           return rows.value() != kNoValue && program[rows].rank() > 0 &&
                  program[rows].strides.back() != 1;
         });
}

Traits traits_of(const Program& program, const Node& node) {
  Traits traits = traits_of_operator(node.op);
  const auto has = [&](std::string_view name, double number) {
    const Argument* argument = node.find(name);
    return argument != nullptr && argument->is(number);
  };
  if ((traits & kDraws) != 0 && (has("train", 0) || has("dropout_p", 0))) traits &= ~kDraws;
  if ((traits & kCommutes) != 0 && node.find("alpha") != nullptr && !has("alpha", 1))
    traits &= ~kCommutes;
  if (const Argument* exponent = (traits & kSteep) != 0 ? node.find("exponent") : nullptr) {
    if (exponent->number().value_or(0) >= 1) traits &= ~kSteep;
  }
  if ((traits & kSizedByValues) != 0 && has_fixed_sizes(program, node)) traits &= ~kSizedByValues;
  // A copy that is still on its way must not be read to give it other strides.
  if ((traits & kIgnoresLayout) != 0 &&
      (has("non_blocking", 1) || resamples_by_layout(program, node) ||
       normalizes_by_layout(program, node) || attends_unfused(program, node))) {
    traits &= ~kIgnoresLayout;
  }
  if ((traits & kCapturable) != 0 && is_aten(node.op) && may_refuse(program, node))
    traits |= kMayRefuse;
  return traits;
}

bool writes(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments, size_t index) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::Argument& formal = schema.arguments()[index];
  if (formal.alias_info() != nullptr && formal.alias_info()->isWrite()) return true;
  // Such a schema was inferred from a function's type, and promises nothing.
  if (!is_aten(op) && schema.aliasAnalysis() == c10::AliasAnalysisKind::CONSERVATIVE) return true;
  // The schemas of batch and instance normalization do not admit to writing the running statistics.
  if (!formal.name().starts_with("running_")) return false;
  const auto training = schema.argumentIndexWithName("training");
  return !training || !arguments[*training].isBool() || arguments[*training].toBool();
}

}  // namespace polytrace::ir
