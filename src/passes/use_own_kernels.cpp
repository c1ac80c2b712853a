// Hands convolutions, linear layers and norms to polytrace's kernels, which work channels-last.
#include "backends/cpu/operators.h"
#include "passes/analysis.h"
#include "passes/passes.h"
#include "passes/rounding_sensitive.h"

namespace polytrace::passes {
namespace {

Argument ints(std::vector<int64_t> values) { return Argument::of_constant(std::move(values)); }
Argument optional_tensor(const Argument& argument) {
  return is_none(argument) ? Argument{} : argument;
}

// A list of one stands for both sides.
std::array<int64_t, 2> pair_in(const Argument& argument) {
  const auto values = argument.constant.toDimVector();
  return {values.front(), values.back()};
}

bool lower_convolution(const Tape& tape, Node& node) {
  const auto& taped = node.arguments;
  if (tape.values[taped[0].value()].rank() != 4 || taped[6].constant.toInt() != 1 ||
      pair_in(taped[5]) != std::array<int64_t, 2>{1, 1}) {
    return false;
  }
  const auto [down, across] = pair_in(taped[3]);
  const auto [rows, columns] = pair_in(taped[4]);
  std::vector<Argument> arguments(conv::kCount);
  arguments[conv::kInput] = taped[0];
  arguments[conv::kWeight] = taped[1];
  arguments[conv::kBias] = optional_tensor(taped[2]);
  arguments[conv::kStride] = ints({down, across});
  arguments[conv::kPadding] = ints({rows, rows, columns, columns});
  arguments[conv::kSilu] = Argument::of_constant(false);
  arguments[conv::kUpsampled] = ints({});
  node.op = find_operator("polytrace::conv2d");
  node.arguments = std::move(arguments);
  return true;
}

bool lower_linear(const Tape& tape, Node& node) {
  const auto& taped = node.arguments;
  const ir::Value& weight = tape.values[taped[1].value()];
  if (weight.rank() != 2 || (!is_none(taped[2]) && tape.values[taped[2].value()].sizes !=
                                                       c10::DimVector{weight.sizes[0]})) {
    return false;
  }
  node.op = find_operator("polytrace::linear");
  node.arguments = {taped[0], taped[1], optional_tensor(taped[2]), {}};
  return true;
}

bool lower_layer_norm(Node& node) {
  const auto& taped = node.arguments;
  if (taped[1].constant.toListRef().size() != 1) return false;
  node.op = find_operator("polytrace::layer_norm");
  node.arguments = {taped[0], optional_tensor(taped[2]), optional_tensor(taped[3]), taped[4]};
  return true;
}

// Becomes two nodes, so that the second can be folded into whatever comes next.
bool lower_group_norm(Tape& tape, Node& node, std::vector<Node>& earlier) {
  const auto& taped = node.arguments;
  ir::Metadata scales = tape.values[node.results[0].value()];
  if (scales.rank() < 3) return false;
  scales.strides = {2 * scales.sizes[1], scales.sizes[1], 1};
  scales.sizes = {scales.sizes[0], 2, scales.sizes[1]};
  const Argument affine = Argument::of_value(add_value(tape, scales));
  Node statistics{
      find_operator("polytrace::group_norm_affine"),
      {taped[0], taped[1], optional_tensor(taped[2]), optional_tensor(taped[3]), taped[4]},
      {affine}};
  statistics.modes = node.modes;
  earlier.push_back(std::move(statistics));
  node.op = find_operator("polytrace::apply_affine");
  node.arguments = {taped[0], affine, Argument::of_constant(false)};
  return true;
}

bool lower(Tape& tape, Node& node, const std::vector<bool>& sensitive, std::vector<Node>& earlier) {
  if (!suits_own_kernels(tape, node)) return false;
  // Winograd leaves rounding noise where a convolution of a mask has exact zeros and whole numbers.
  if (is(node, "aten::conv2d"))
    return !sensitive[node.results[0].value()] && lower_convolution(tape, node);
  if (is(node, "aten::linear")) return lower_linear(tape, node);
  if (is(node, "aten::layer_norm")) return lower_layer_norm(node);
  return is(node, "aten::group_norm") && lower_group_norm(tape, node, earlier);
}

}  // namespace

int use_own_kernels(Tape& tape) {
  cpu::operators::register_operators();
  const std::vector<bool> sensitive = find_rounding_sensitive(tape);
  std::vector<Node> lowered;
  lowered.reserve(tape.nodes.size());
  int count = 0;
  for (Node& node : tape.nodes) {
    count += static_cast<int>(lower(tape, node, sensitive, lowered));
    lowered.push_back(std::move(node));
  }
  tape.nodes = std::move(lowered);
  return count;
}

}  // namespace polytrace::passes
