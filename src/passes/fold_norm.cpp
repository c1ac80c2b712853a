// Lets a convolution apply the group normalization and SiLU before it as it loads its input.
#include "passes/analysis.h"
#include "passes/passes.h"

namespace polytrace::passes {

int fold_norm(Tape& tape) {
  Analysis analysis(tape);
  for (Node& node : tape.nodes) {
    if (!is(node, "polytrace::conv2d")) continue;
    const Node* norm = analysis.absorbable(node.arguments[conv::kInput], node);
    if (!is(norm, "polytrace::apply_affine")) continue;
    node.arguments[conv::kInput] = norm->arguments[affine::kInput];
    node.arguments[conv::kAffine] = norm->arguments[affine::kAffine];
    node.arguments[conv::kSilu] = norm->arguments[affine::kSilu];
    analysis.drop(*norm);
  }
  return analysis.sweep();
}

}  // namespace polytrace::passes
