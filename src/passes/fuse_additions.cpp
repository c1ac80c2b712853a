// Adds a residual or a per-sample bias as a convolution or a linear layer stores its result.
#include "passes/analysis.h"
#include "passes/passes.h"

namespace polytrace::passes {
namespace {

// The free argument of `layer` that can take `addend`.
std::optional<size_t> place_for(const Tape& tape, const Node& layer, const ir::Value& addend) {
  const bool is_convolution = is(layer, "polytrace::conv2d");
  if (!is_convolution && !is(layer, "polytrace::linear")) return std::nullopt;
  const auto& sizes = tape.values[layer.results[0].value()].sizes;
  const size_t residual = is_convolution ? size_t{conv::kResidual} : size_t{linear::kResidual};
  if (addend.sizes == sizes && is_none(layer.arguments[residual])) return residual;
  if (is_convolution && is_none(layer.arguments[conv::kSampleBias]) &&
      (addend.sizes == c10::DimVector{sizes[0], sizes[1], 1, 1} ||
       addend.sizes == c10::DimVector{1, sizes[1], 1, 1})) {
    return conv::kSampleBias;
  }
  return std::nullopt;
}

}  // namespace

int fuse_additions(Tape& tape) {
  Analysis analysis(tape);
  for (Node& node : tape.nodes) {
    if (!is(node, "aten::add.Tensor") || !is_number(node.arguments[2], 1) ||
        node.arguments[0].value() == ir::kNoValue || node.arguments[1].value() == ir::kNoValue ||
        !suits_own_kernels(tape, node)) {
      continue;
    }
    // The later operand first: moving the other one down would keep its input alive for longer.
    const size_t later = node.arguments[1].value() > node.arguments[0].value() ? 1 : 0;
    for (const size_t side : {later, 1 - later}) {
      const Node* layer = analysis.absorbable(node.arguments[side], node);
      if (layer == nullptr) continue;
      const Argument addend = node.arguments[1 - side];
      const auto place = place_for(tape, *layer, tape.values[addend.value()]);
      if (!place) continue;
      node.op = layer->op;
      node.arguments = layer->arguments;
      node.arguments[*place] = addend;
      analysis.drop(*layer);
      break;
    }
  }
  return analysis.sweep();
}

}  // namespace polytrace::passes
