// Turns `x * sigmoid(x)`, which is how many models spell it, into SiLU, which can be fused.
#include "passes/analysis.h"
#include "passes/passes.h"

namespace polytrace::passes {

int recognize_silu(Tape& tape) {
  Analysis analysis(tape);
  for (Node& node : tape.nodes) {
    // In 16 bits, eager's second rounding is too large to leave out.
    if (!is(node, "aten::mul.Tensor") || !suits_own_kernels(tape, node)) continue;
    for (const size_t side : {1, 0}) {
      const Node* gate = analysis.absorbable(node.arguments[side], node);
      if (!is(gate, "aten::sigmoid") ||
          gate->arguments[0].value() != node.arguments[1 - side].value()) {
        continue;
      }
      node.op = find_operator("aten::silu");
      node.arguments = gate->arguments;
      analysis.drop(*gate);
      break;
    }
  }
  return analysis.sweep();
}

}  // namespace polytrace::passes
