// Rewrites within ATen: one spelling for one operation, and no needless copy.
#include "ops/element_of.h"
#include "passes/rewrite.h"

namespace polytrace::passes {
namespace {

constexpr std::string_view kMultiply = "mul.Tensor multiply.Tensor";

bool drop_copy(Match& match, const Context& /*context*/) {
  const Value& source = match.program()[match["x"]];
  const ValueId id = match.root().results[0].value();
  const Value& copy = match.program().values[id];
  // Attention chooses its kernel by the strides, and autocast keeps the casts of parameters.
  static const Pattern kAttention = op("scaled_dot_product_attention");
  const auto attends = [](const Node* user) { return kAttention.admits(*user); };
  if (source.requires_grad != copy.requires_grad ||
      (source.strides != copy.strides && std::ranges::any_of(match.editor().users(id), attends))) {
    return false;
  }
  return source.dtype == copy.dtype && source.is_dense() && source.dtype != at::kBool &&
         !c10::isComplexType(source.dtype) && match.forward(match["x"]);
}

// Only a backend's kernels are known to be as fast on the channels-last image that is left.
bool drop_contiguous(Match& match, const Context& context) {
  const Value& source = match.program()[match["x"]];
  return source.rank() == 4 && source.strides[1] == 1 && drop_copy(match, context);
}

// Some models widen an image just to repeat its pixels, which PyTorch once could not do in 16 bits.
bool drop_widening(Match& match, const Context& /*context*/) {
  const Program& program = match.program();
  Node upsampling = match.node("large");
  const Argument narrow = before_widening(match, upsampling.arguments[0]);
  if (!is_cast(program, match.root()) || narrow.value() == upsampling.arguments[0].value() ||
      program[narrow].dtype != program[match.root().results[0]].dtype ||
      !upsampling.is(kIgnoresLayout)) {
    return false;
  }
  upsampling.arguments[0] = narrow;
  return match.replace_with(std::move(upsampling));
}

bool spell_silu(Match& match, const Context& /*context*/) {
  return match.replace_with(make_node("silu", {{"self", match["x"]}}));
}

bool transposes_a_matrix(const Match& match) {
  const Node& view = match.node("transposed");
  const auto is_odd = [](const Argument& dim) { return dim.constant.toInt() % 2 != 0; };
  if (match.sizes(match["weight"]).size() != 2) return false;
  if (const Argument* dims = view.find("dims")) return dims->constant.toDimVector()[0] % 2 != 0;
  return view.find("dim0") == nullptr || is_odd(view["dim0"]) != is_odd(view["dim1"]);
}

// Quantized weights are often transposed first and widened afterwards.
bool transpose_last(Match& match, const Context& /*context*/) {
  static const Pattern kTransposition = op("t");
  const Program& program = match.program();
  Node step = match.root();
  Metadata result = program[step.results[0]];
  const bool is_product = step.find("other") != nullptr && !is_cast(program, step);
  if (result.rank() != 2 || result.strides[0] != 1 || !step.is(kIgnoresLayout) ||
      match.editor().keeps_layout(step.results[0].value()) || (is_product && !step.is(kCommutes))) {
    return false;
  }
  for (Argument& operand : std::span(step.arguments).first(is_product ? 2 : 1)) {
    const Node* view = match.editor().producer(operand);
    if (view == nullptr || !kTransposition.admits(*view) || program[operand].rank() != 2)
      return false;
    match.absorb(*view);
    operand = view->arguments[0];
  }
  std::swap(result.sizes[0], result.sizes[1]);
  std::swap(result.strides[0], result.strides[1]);
  return match.replace_with(make_node("t", {{"self", match.add(step, result)}}));
}

// With its operands in one type already, a product can go to a kernel.
bool spell_autocast(Match& match, const Context& /*context*/) {
  const Program& program = match.program();
  Node product = match.root();
  const Value& result = program[product.results[0]];
  const auto device = std::ranges::find(kDeviceTypes, result.device.type()) - kDeviceTypes.begin();
  const Modes& modes = program.modes[product.modes];
  if (!modes.autocast[device] || modes.autocast_dtype[device] != result.dtype) return false;
  for (Argument& operand : product.arguments) {
    if (operand.value() == kNoValue) continue;
    Metadata cast = program[operand];
    if (!ops::is_computed(cast.dtype) || cast.dtype == result.dtype || cast.device != result.device)
      continue;
    cast.dtype = result.dtype;
    cast.requires_grad = false;
    operand = match.add(
        make_node("polytrace::autocast", {{"input", operand}, {"dtype", result.dtype}}), cast);
  }
  return !match.edit().added.empty() && match.replace_with(std::move(product));
}

bool spell_linear(Match& match, const Context& /*context*/) {
  const Node& product = match.root();
  const Argument bias = product.find("beta") != nullptr ? product["self"] : Argument{};
  return transposes_a_matrix(match) &&
         match.replace_with(make_node(
             "linear", {{"input", match["x"]}, {"weight", match["weight"]}, {"bias", bias}}));
}

bool spell_padding(Match& match, const Context& /*context*/) {
  const Node& pad = match.root();
  return pad["mode"].constant.toStringRef() == "constant" &&
         (pad["value"].is_none() || pad["value"].is(0)) &&
         match.replace_with(
             make_node("constant_pad_nd", {{"self", pad["self"]}, {"pad", pad["pad"]}}));
}

}  // namespace

Rewrites canonicalizing() {
  const Pattern transposed =
      op("t numpy_T mT transpose.int permute", {{"self", "weight"}}).as("transposed");
  return {
      {"drop_copies",
       op("mul.Tensor mul.Scalar div.Tensor div.Scalar", {{"self", "x"}, {"other", 1}}), drop_copy,
       Scope::Anywhere},
      {"drop_copies", op("contiguous", {{"self", "x"}}), drop_contiguous},
      {"drop_copies", op(kCasts, {{"self", op(kNearestUpsamplings).as("large")}}), drop_widening},
      {"spell_silu",
       op(kMultiply, {{"self", op("sigmoid special_expit", {{"self", "x"}})}, {"other", "x"}}),
       spell_silu},
      {"spell_autocast",
       op("linear matmul mm addmm conv2d conv2d.padding conv3d convolution _convolution "
          "_convolution.deprecated scaled_dot_product_attention"),
       spell_autocast},
      {"transpose_last", op(kCasts), transpose_last},
      {"transpose_last", op("mul.Tensor"), transpose_last},
      {"spell_linear",
       op("matmul mm", {{"self", "x"}, {"other", transposed}, {"mat2", transposed}}), spell_linear},
      {"spell_linear",
       op("addmm", {{"mat1", "x"}, {"mat2", transposed}, {"beta", 1}, {"alpha", 1}}), spell_linear},
      {"spell_padding", op("pad"), spell_padding},
  };
}

}  // namespace polytrace::passes
