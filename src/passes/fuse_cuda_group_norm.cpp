// Lets a group normalization add the biases before it and apply the SiLU after it.
#include "passes/cuda_nodes.h"
#include "passes/passes.h"

namespace polytrace::passes {

int fuse_cuda_group_norm(Tape& tape) {
  using namespace cuda_group_norm;
  Analysis analysis(tape);
  for (Node& node : tape.nodes) {
    if (is(node, "polytrace::cuda_group_norm")) {
      const Node* add = analysis.absorbable(node.arguments[kInput], node);
      if (!is(add, "polytrace::cuda_add") || !is_none(add->arguments[cuda_add::kResidual]))
        continue;
      node.arguments[kInput] = add->arguments[cuda_add::kInput];
      node.arguments[kBias] = add->arguments[cuda_add::kBias];
      node.arguments[kSampleBias] = add->arguments[cuda_add::kSampleBias];
      analysis.drop(*add);
    } else if (is(node, "aten::silu")) {
      const Node* norm = analysis.absorbable(node.arguments[0], node);
      if (!is(norm, "polytrace::cuda_group_norm") || norm->arguments[kSilu].constant.toBool())
        continue;
      node.op = norm->op;
      node.arguments = norm->arguments;
      node.arguments[kSilu] = Argument::of_constant(true);
      analysis.drop(*norm);
    }
  }
  return analysis.sweep();
}

}  // namespace polytrace::passes
