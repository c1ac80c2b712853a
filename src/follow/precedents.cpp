#include "follow/precedents.h"

#include <ATen/core/jit_type.h>
#include <c10/core/Contiguity.h>
#include <c10/core/MemoryFormat.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <numeric>

#include "graph/hasher.h"
#include "ir/bytes.h"
#include "rules/shape_rules.h"
#include "trace/generalization.h"

namespace polytrace::follow {
namespace {

using ir::Argument;
using ir::Metadata;
using ir::Node;
using ir::Program;
using ir::ValueId;
using Order = c10::SmallVector<char, 8>;

// Stored precedents outlive this code. Change it whenever a key or an outcome changes its meaning.
constexpr char kScheme = 2;

// An outcome is empty if it cannot be foreseen. Otherwise it is kReturnsFirst, or for each result
// its type, its device's type and index, and then kLikeFirst or kInOrder and its dimensions.
enum : char { kReturnsFirst = 'F', kLikeFirst = 'L', kInOrder = 'O' };

// Integers that only say how large a result is.
constexpr auto kSizeArguments = std::to_array<std::string_view>(
    {"size", "output_size", "pad", "repeats", "n", "m", "steps", "start", "length"});

// From the outermost. Of two dimensions with one stride, that of size 1 lies inside.
Order order_of(const Metadata& tensor) {
  Order order(tensor.rank());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](char dim) {
    return std::tuple(-tensor.strides[dim], tensor.sizes[dim] == 1, dim);
  });
  return order;
}

c10::DimVector strides_in(std::span<const char> order, c10::IntArrayRef sizes) {
  c10::DimVector strides(sizes.size());
  int64_t stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); stride *= sizes[*dim++])
    strides[*dim] = stride;
  return strides;
}

// These choose by their sizes among ways that lay their results out differently.
bool lays_out_by_size(const Program& program, const Node& node) {
  const std::string& name = node.op.operator_name().name;
  if (name == "aten::einsum" || name == "aten::roll" || name == "aten::glu" ||
      name.starts_with("aten::fft_"))
    return true;
  return name.find("conv") != name.npos && !ir::all_values(node.arguments, [&](ValueId id) {
           const Metadata& tensor = program.values[id];
           return !c10::is_channels_last_strides_3d(c10::IntArrayRef(tensor.sizes),
                                                    {tensor.strides});
         });
}

class Key {
 public:
  Key(const Program& program, const Node& node) : program_(program), node_(node) {
    ir::for_each_value(node.arguments, [&](ValueId id) {
      const Metadata& tensor = program.values[id];
      if (tensor.rank() < 2 || tensor.sizes[0] != 1) return;
      const Order order = order_of(tensor);
      is_batch_free_ &= order[0] == 0 && !(is_attention_ && tensor.sizes[1] == 1);
    });
    bytes_.reserve(512);
    bytes_ += kScheme;
    bytes_ += node.op.operator_name().name;
    bytes_ += node.op.operator_name().overload_name;
    add(program.modes[node.modes]);
    for (size_t i = 0; i < node.arguments.size(); ++i) {
      const Argument& argument = node.arguments[i];
      add(argument.values.size());
      for (const ValueId id : argument.values) add_tensor(id, i == kMaskPosition);
      if (argument.values.empty()) add_constant(argument.constant, node.op.schema().arguments()[i]);
    }
  }

  // A side of 1 fits any layout, and so changes what PyTorch chooses. A batch of 1 does not,
  // unless another argument has one that does not lie outermost, or attention has one head too.
  void add_ones(c10::IntArrayRef sizes, bool first_is_outermost = true) {
    add(sizes.size());
    if (needs_sizes_) std::ranges::for_each(sizes, [&](int64_t size) { add(size); });
    for (size_t dim = is_batch_free_ && first_is_outermost ? 1 : 0; dim < sizes.size(); ++dim)
      add(sizes[dim] == 1);
  }

  uint64_t hash() const { return graph::hash_bytes(bytes_); }

 private:
  static constexpr size_t kMaskPosition = 3;

  void add(const auto& value) { ir::append_bytes(bytes_, value); }

  void add_tensor(ValueId id, bool is_mask) {
    if (id == ir::kNoValue) return add('-');
    const Metadata& tensor = program_.values[id];
    const c10::IntArrayRef sizes = tensor.sizes;
    const c10::IntArrayRef strides = tensor.strides;
    const Order order = order_of(tensor);
    bytes_.append(order.begin(), order.end());
    add_ones(sizes, sizes.size() > 1 && order[0] == 0);
    for (const int64_t stride : strides) add(stride == 0 ? '0' : stride == 1 ? '1' : 'n');
    for (size_t i = 1; i < order.size(); ++i) add(strides[order[i - 1]] == strides[order[i]]);
    // Attention chooses its kernel, and so its result's layout, by its heads.
    if (is_attention_ && sizes.size() == 4 && !is_mask) add(std::array{sizes[1], sizes[3]});
    add(tensor.keys.raw_repr());
    add(tensor.dtype);
    add(tensor.device.index());
    add(std::array{tensor.requires_grad, tensor.element_count() == 0, tensor.is_dense(),
                   strides.equals(strides_in(order, sizes)),
                   c10::_compute_contiguous(sizes, strides, tensor.element_count()),
                   c10::_compute_channels_last_contiguous_2d(sizes, strides),
                   c10::_compute_channels_last_contiguous_3d(sizes, strides),
                   c10::is_channels_last_strides_2d(sizes, strides),
                   c10::is_channels_last_strides_3d(sizes, strides)});
  }

  void add_constant(const c10::IValue& constant, const c10::Argument& formal) {
    if (constant.isList()) {
      add(constant.toListRef().size());
      for (const c10::IValue& item : constant.toListRef()) add_constant(item, formal);
    } else if (const auto number = ir::number_in(constant)) {
      const double value =
          std::visit([](auto plain) { return static_cast<double>(plain); }, *number);
      add(number->index());
      add(is_free(formal) && std::abs(value) <= largest_safe() ? (value > 0) - (value < 0) + 0.5
                                                               : value);
    } else if (constant.isTensor()) {
      add(constant.toTensor().defined());
    } else {
      bytes_ += constant.isNone() ? "None" : c10::str(constant);
    }
  }

  // Whether only the number's sign and type can change the kind of result.
  static bool is_free(const c10::Argument& formal) {
    return trace::is_arithmetic(formal, /*with_floats=*/false) || formal.name() == "scale" ||
           std::ranges::count(kSizeArguments, formal.name()) != 0;
  }

  // PyTorch refuses a number that does not fit a narrow type.
  double largest_safe() const {
    size_t bytes = 4;
    const auto narrow = [&](c10::ScalarType type) {
      if (type != at::kBool) bytes = std::min(bytes, c10::elementSize(type));
    };
    ir::for_each_value(node_.arguments, [&](ValueId id) { narrow(program_.values[id].dtype); });
    const Argument* dtype = node_.find("dtype");
    if (dtype != nullptr && !dtype->is_none()) narrow(dtype->constant.toScalarType());
    return std::ldexp(1, 8 * static_cast<int>(bytes) - 1) - 1;
  }

  const Program& program_;
  const Node& node_;
  const bool is_attention_ = node_.op.operator_name().name.ends_with("attention");
  const bool needs_sizes_ = lays_out_by_size(program_, node_);
  bool is_batch_free_ = true;
  std::string bytes_;
};

bool only_computes(const Node& node) {
  return node.is(ir::kCapturable) && !node.is(ir::kEffects | ir::kView) &&
         !node.op.hasTag(at::Tag::inplace_view) && !node.arguments.empty();
}

// A variance warns if it has no degree of freedom, which turns on sizes that a key leaves out.
bool may_warn(const Program& program, const Node& node, const c10::DimVector& result) {
  const Argument* correction = node.find("correction");
  if (correction == nullptr && node.find("unbiased") == nullptr) return false;
  const int64_t count = program[node.arguments[0]].element_count() / c10::multiply_integers(result);
  return static_cast<double>(count) <=
         (correction != nullptr ? correction->number().value_or(1) : 1);
}

// Has no outcome, and only says that the operator has been met, with 8-bit numbers or without.
uint64_t key_of_operator(const Program& program, const Node& node) {
  const auto is_wide = [](c10::ScalarType type) {
    return type == at::kBool || c10::elementSize(type) > 1;
  };
  const Argument* dtype = node.find("dtype");
  graph::Hasher hasher;
  hasher.add(node.op.operator_name().name);
  hasher.add(static_cast<uint64_t>(
      ir::all_values(node.arguments,
                     [&](ValueId id) { return is_wide(program.values[id].dtype); }) &&
      (dtype == nullptr || !dtype->constant.isInt() || is_wide(dtype->constant.toScalarType()))));
  return hasher.digest();
}

ValueId first_of(const Node& node) {
  return node.arguments.empty() ? ir::kNoValue : node.arguments[0].value();
}

// `made` is the number of values that there were before the node.
std::string outcome_of(const Program& tape, const Node& node, ValueId made) {
  const ValueId first = first_of(node);
  if (node.results.size() == 1 && first != ir::kNoValue && node.results[0].value() == first)
    return {kReturnsFirst};
  std::string outcome;
  for (const Argument& result : node.results) {
    const ValueId id = result.value();
    if (id < made || !node.written.empty()) return {};
    const ir::Value& value = tape.values[id];
    if (value.storage != id || value.requires_grad || value.is_lazy()) return {};
    outcome += {static_cast<char>(value.dtype), static_cast<char>(value.device.type()),
                static_cast<char>(value.device.index())};
    const Order order = order_of(value);
    if (value.strides == strides_in(order, value.sizes)) {
      outcome.push_back(kInOrder);
      outcome.append(order.begin(), order.end());
    } else if (first != ir::kNoValue && value.is_dense() &&
               tape.values[first].sizes == value.sizes &&
               tape.values[first].strides == value.strides) {
      outcome.push_back(kLikeFirst);
    } else {
      return {};
    }
  }
  return outcome;
}

// The outcome may come from a file.
std::optional<Metadata> take_result(std::string_view& outcome, const c10::DimVector& sizes,
                                    const Metadata* first) {
  constexpr size_t kHead = 4;
  if (outcome.size() < kHead || outcome[0] < 0 || outcome[2] < -1 ||
      outcome[0] >= static_cast<char>(c10::ScalarType::Undefined) ||
      std::ranges::count(ir::kDeviceTypes, static_cast<c10::DeviceType>(outcome[1])) == 0) {
    return std::nullopt;
  }
  Metadata result{sizes, {}, static_cast<c10::ScalarType>(outcome[0])};
  result.device = {static_cast<c10::DeviceType>(outcome[1]),
                   static_cast<c10::DeviceIndex>(outcome[2])};
  const bool is_like_first = outcome[3] == kLikeFirst;
  outcome.remove_prefix(kHead);
  if (is_like_first) {
    if (first == nullptr || first->sizes != sizes || !first->is_dense()) return std::nullopt;
    result.strides = first->strides;
    return result;
  }
  const std::string_view order = outcome.substr(0, sizes.size());
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (order.find(static_cast<char>(dim)) == order.npos) return std::nullopt;
  }
  outcome.remove_prefix(order.size());
  result.strides = strides_in(order, sizes);
  return result;
}

rules::SymbolicArgument as_constants(const Program& program, const Argument& argument) {
  rules::SymbolicArgument symbolic;
  for (const ValueId id : argument.values) {
    auto& tensor = symbolic.tensors.emplace_back();
    if (id == ir::kNoValue) continue;
    const ir::Value& value = program.values[id];
    tensor = {{value.sizes.begin(), value.sizes.end()}, value.dtype};
  }
  const c10::IValue& constant = argument.constant;
  if (ir::is_wrapped_number(constant)) {
    symbolic.tensors.emplace_back(rules::SymbolicTensor{{}, constant.toTensor().scalar_type()});
  } else if (!constant.isTensor()) {
    symbolic.value = constant;
  }
  for (const c10::IValue& item :
       constant.isList() ? constant.toListRef() : c10::ArrayRef(constant)) {
    if (const auto number = ir::number_in(item))
      symbolic.numbers.push_back(guards::Expr::constant(*number));
  }
  return symbolic;
}

}  // namespace

void learn(const Program& tape, c10::function_ref<bool(c10::Device)> is_worthwhile,
           Precedents& precedents) {
  ValueId made = static_cast<ValueId>(tape.input_count);
  for (const Node& node : tape.nodes) {
    ir::for_each_value(node.arguments, [&](ValueId id) { made = std::max(made, id + 1); });
    const auto pays = [&](ValueId id) { return is_worthwhile(tape.values[id].device); };
    if (!ir::all_values(node.arguments, std::not_fn(pays)))
      precedents.try_emplace(key_of_operator(tape, node));
    if (only_computes(node) && !node.error && ir::all_values(node.results, pays)) {
      Key key(tape, node);
      ir::for_each_value(node.results, [&](ValueId id) { key.add_ones(tape.values[id].sizes); });
      std::string outcome = node.is(ir::kMayRefuse) ? "" : outcome_of(tape, node, made);
      const auto [known, is_new] = precedents.try_emplace(key.hash(), outcome);
      if (known->second != outcome) known->second.clear();
    }
    ir::for_each_value(node.results, [&](ValueId id) { made = std::max(made, id + 1); });
  }
}

bool has_been_met(const Program& program, const Node& node, const Precedents& precedents) {
  return precedents.contains(key_of_operator(program, node));
}

std::optional<Sizes> result_sizes(const Program& program, const Node& node) {
  std::vector<rules::SymbolicArgument> arguments;
  arguments.reserve(node.arguments.size());
  for (const Argument& argument : node.arguments)
    arguments.push_back(as_constants(program, argument));
  guards::GuardSet none({}, [] { return std::string(); });
  const auto shapes = rules::result_shapes(node.op.schema(), arguments, none);
  if (!shapes) return std::nullopt;
  Sizes all;
  for (const rules::Shape& shape : *shapes) {
    c10::DimVector& sizes = all.emplace_back();
    for (const guards::Expr& size : shape) {
      if (sizes.emplace_back(size.as_int().value_or(0)) <= 0) return std::nullopt;
    }
  }
  return all;
}

Prediction predict(const Program& program, const Node& node, const Precedents& precedents) {
  if (!only_computes(node) || node.is(ir::kMayRefuse)) return {};
  const auto all_sizes = result_sizes(program, node);
  if (!all_sizes || (!all_sizes->empty() && may_warn(program, node, all_sizes->front()))) return {};
  Key key(program, node);
  for (const c10::DimVector& sizes : *all_sizes) key.add_ones(sizes);
  const auto known = precedents.find(key.hash());
  if (known == precedents.end()) return {Prediction::Kind::Unprecedented};

  std::string_view outcome = known->second;
  const Metadata* first =
      first_of(node) == ir::kNoValue ? nullptr : &program.values[first_of(node)];
  if (outcome == std::string{kReturnsFirst}) {
    if (first == nullptr || *all_sizes != Sizes{first->sizes}) return {};
    return {Prediction::Kind::FirstArgument};
  }
  Prediction prediction{Prediction::Kind::New};
  for (const c10::DimVector& sizes : *all_sizes) {
    auto result = take_result(outcome, sizes, first);
    if (!result) return {};
    prediction.results.push_back(*std::move(result));
  }
  if (prediction.results.size() != node.op.schema().returns().size()) return {};
  return prediction;
}

}  // namespace polytrace::follow
