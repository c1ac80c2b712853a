// Computes `a * gelu(b)`, for the two halves of one tensor, in one sweep.
#include "passes/cuda_nodes.h"
#include "passes/passes.h"

namespace polytrace::passes {
namespace {

bool halves_last_dimension(const Tape& tape, const Node* split, ValueId first, ValueId second) {
  if (!is(split, "aten::chunk") ||
      split->results[0].values != decltype(Argument::values){first, second}) {
    return false;
  }
  const ir::Value& whole = tape.values[split->arguments[0].value()];
  return tape.values[first].sizes == tape.values[second].sizes &&
         whole.sizes.back() == 2 * tape.values[first].sizes.back();
}

int fuse_geglu_into(const char* kernel, Tape& tape, Suits suits) {
  Analysis analysis(tape);
  int count = 0;
  for (Node& node : tape.nodes) {
    if (!is(node, "aten::mul.Tensor") || !suits(tape, node)) continue;
    for (const size_t side : {1, 0}) {
      const Node* gelu = analysis.absorbable(node.arguments[side], node);
      if (!is(gelu, "aten::gelu") || gelu->arguments[1].constant.toStringRef() != "none") continue;
      const Argument& linear_half = node.arguments[1 - side];
      const Node* split = analysis.absorbable(gelu->arguments[0], node);
      if (split == nullptr || split != analysis.absorbable(linear_half, node) ||
          !halves_last_dimension(tape, split, linear_half.value(), gelu->arguments[0].value())) {
        continue;
      }
      node.op = find_operator(kernel);
      node.arguments = {split->arguments[0]};
      analysis.drop(*gelu);
      analysis.drop(*split);
      ++count;
      break;
    }
  }
  analysis.sweep();
  return count;
}

}  // namespace

int fuse_geglu(Tape& tape) { return fuse_geglu_into("polytrace::geglu", tape, suits_own_kernels); }

int fuse_cuda_geglu(Tape& tape) {
  return fuse_geglu_into("polytrace::cuda_geglu", tape, suits_cuda_kernels);
}

}  // namespace polytrace::passes
