// Adds a residual or a per-sample bias in the same sweep as a convolution's bias.
#include "passes/cuda_nodes.h"
#include "passes/passes.h"

namespace polytrace::passes {
namespace {

// The argument of `cuda_add` that takes an addend of these sizes, or else kInput.
size_t cuda_place_for(const c10::DimVector& sum, const c10::DimVector& addend) {
  if (addend == sum) return cuda_add::kResidual;
  const bool per_sample =
      addend == c10::DimVector{sum[0], sum[1], 1, 1} || addend == c10::DimVector{1, sum[1], 1, 1};
  return per_sample ? cuda_add::kSampleBias : cuda_add::kInput;
}

}  // namespace

int fuse_cuda_additions(Tape& tape) {
  Analysis analysis(tape);
  for (Node& node : tape.nodes) {
    if (!is(node, "aten::add.Tensor") || !is_number(node.arguments[2], 1) ||
        !suits_cuda_kernels(tape, node)) {
      continue;
    }
    for (const size_t side : {1, 0}) {
      const Node* earlier = analysis.absorbable(node.arguments[side], node);
      const Argument addend = node.arguments[1 - side];
      if (!is(earlier, "polytrace::cuda_add") || addend.value() == ir::kNoValue) continue;
      const size_t place = cuda_place_for(tape.values[node.arguments[side].value()].sizes,
                                          tape.values[addend.value()].sizes);
      if (!is_none(earlier->arguments[place])) continue;
      node.op = earlier->op;
      node.arguments = earlier->arguments;
      node.arguments[place] = addend;
      analysis.drop(*earlier);
      break;
    }
  }
  return analysis.sweep();
}

}  // namespace polytrace::passes
