// Applies SiLU in the same sweep as the group normalization before it.
#include "passes/analysis.h"
#include "passes/passes.h"

namespace polytrace::passes {

int fuse_norm_silu(Tape& tape) {
  Analysis analysis(tape);
  for (Node& node : tape.nodes) {
    if (!is(node, "aten::silu")) continue;
    const Node* norm = analysis.absorbable(node.arguments[0], node);
    if (!is(norm, "polytrace::apply_affine") || norm->arguments[affine::kSilu].constant.toBool()) {
      continue;
    }
    node.op = norm->op;
    node.arguments = norm->arguments;
    node.arguments[affine::kSilu] = Argument::of_constant(true);
    analysis.drop(*norm);
  }
  return analysis.sweep();
}

}  // namespace polytrace::passes
