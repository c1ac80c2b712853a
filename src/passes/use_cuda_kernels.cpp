// Makes convolutions and norms work channels-last, and splits off a convolution's bias, which cuDNN
// would add in a sweep of its own anyway.
#include "passes/cuda_nodes.h"
#include "passes/passes.h"
#include "passes/rounding_sensitive.h"

namespace polytrace::passes {
namespace {

bool lower_for_cudnn(Tape& tape, Node& node, std::vector<Node>& earlier) {
  using namespace aten_conv;
  const std::vector<Argument> taped = node.arguments;
  const ir::Metadata result = tape.values[node.results[0].value()];
  if (result.rank() != 4 || taped[kGroups].constant.toInt() != 1) return false;
  const auto& weight = tape.values[taped[kWeight].value()].sizes;
  if (weight[2] * weight[3] == 1 && is_all(taped[kStride], 1) && is_all(taped[kPadding], 0)) {
    node.op = find_operator("polytrace::cuda_conv1x1");
    node.arguments = {taped[kInput], taped[kWeight], or_none(taped[kBias])};
    return true;
  }
  node.op = find_operator("polytrace::cuda_conv2d");
  node.arguments = {taped[kInput], taped[kWeight], taped[kStride], taped[kPadding],
                    taped[kDilation]};
  if (is_none(taped[kBias])) return true;
  const Argument product = Argument::of_value(add_value(tape, result));
  earlier.push_back(node);
  earlier.back().results = {product};
  node.op = find_operator("polytrace::cuda_add");
  node.arguments = {product, taped[kBias], {}, {}};
  return true;
}

bool lower_norm(const Tape& tape, Node& node) {
  const std::vector<Argument> taped = node.arguments;
  const Argument weight = or_none(taped[2]);
  const Argument shift = or_none(taped[3]);
  if (is(node, "aten::layer_norm")) {
    if (taped[1].constant.toListRef().size() != 1) return false;
    node.op = find_operator("polytrace::cuda_layer_norm");
    node.arguments = {taped[0], {}, weight, shift, taped[4]};
    node.results.insert(node.results.begin(), Argument{});
    return true;
  }
  // Around a 3D convolution, which stays as it is, channels-last would cost two transpositions.
  const int64_t rank = tape.values[taped[0].value()].rank();
  if (rank != 3 && rank != 4) return false;
  node.op = find_operator("polytrace::cuda_group_norm");
  node.arguments = {taped[0], {},    {},       taped[1],
                    weight,   shift, taped[4], Argument::of_constant(false)};
  return true;
}

bool lower_for_cuda(Tape& tape, Node& node, const std::vector<bool>& sensitive,
                    std::vector<Node>& earlier) {
  if (!suits_cuda_kernels(tape, node)) return false;
  if (is(node, "aten::conv2d")) {
    return !sensitive[node.results[0].value()] && lower_for_cudnn(tape, node, earlier);
  }
  if (is(node, "polytrace::fp8_linear")) {
    node.arguments.back() = Argument::of_constant(true);
    return true;
  }
  return (is(node, "aten::group_norm") || is(node, "aten::layer_norm")) && lower_norm(tape, node);
}

}  // namespace

int use_cuda_kernels(Tape& tape) {
  const std::vector<bool> sensitive = find_rounding_sensitive(tape);
  std::vector<Node> lowered;
  lowered.reserve(tape.nodes.size());
  int count = 0;
  for (Node& node : tape.nodes) {
    count += static_cast<int>(lower_for_cuda(tape, node, sensitive, lowered));
    lowered.push_back(std::move(node));
  }
  tape.nodes = std::move(lowered);
  return count;
}

}  // namespace polytrace::passes
