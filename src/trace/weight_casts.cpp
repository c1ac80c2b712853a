#include "trace/weight_casts.h"

#include <algorithm>

namespace polytrace::trace {
namespace {

bool holds_every_value(const Value& wide, const Value& narrow) {
  return at::isFloatingType(wide.dtype) && at::isFloatingType(narrow.dtype) &&
         c10::elementSize(wide.dtype) > c10::elementSize(narrow.dtype) &&
         narrow.dtype != at::kFloat8_e8m0fnu && wide.device == narrow.device &&
         wide.sizes == narrow.sizes && wide.strides == narrow.strides;
}

bool is_cast(const Node& node) {
  return node.op.operator_name().name == "aten::to" && !node.error &&
         node.arguments[0].value() != kNoValue;
}

}  // namespace

bool announces_data_assignment(const c10::OperatorHandle& op) {
  return op.operator_name().name == "aten::_has_compatible_shallow_copy_type";
}

bool widens(const Tape& tape, const Node& node) {
  return is_cast(node) && holds_every_value(tape.values[node.results[0].value()],
                                            tape.values[node.arguments[0].value()]);
}

bool narrows(const Tape& tape, const Node& node) {
  return is_cast(node) && holds_every_value(tape.values[node.arguments[0].value()],
                                            tape.values[node.results[0].value()]);
}

std::vector<at::Tensor> cast_weights(const Tape& tape) {
  std::vector<at::Tensor> weights;
  for (const Node& node : tape.nodes) {
    if (!node.casts_weight) continue;
    const at::Tensor& weight = tape.values[node.arguments[0].value()].state;
    if (weight.defined()) weights.push_back(weight);
  }
  return weights;
}

bool owns_memory(const at::Tensor& weight) { return weight.storage().use_count() == 1; }

WeightCast WeightCast::of(const at::Tensor& weight, ValueId state, ValueId wide) {
  return {weight, weight.tensor_data(), state, wide};
}

bool WeightCast::can_end() const {
  const auto bytes = [](const at::Tensor& tensor) {
    return tensor.tensor_data().contiguous().view(-1).view(at::kByte);
  };
  return owns_memory(weight) && owns_memory(original) &&
         weight.scalar_type() == original.scalar_type() && weight.sizes() == original.sizes() &&
         weight.strides() == original.strides() && bytes(weight).equal(bytes(original));
}

WeightCast* find_cast(std::vector<WeightCast>& casts, const at::Tensor& weight) {
  const auto found = std::ranges::find_if(
      casts, [&](const WeightCast& swap) { return swap.weight.is_same(weight); });
  return found == casts.end() ? nullptr : &*found;
}

}  // namespace polytrace::trace
