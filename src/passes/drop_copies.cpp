// Drops `x / 1`, `x * 1` and `contiguous`, where nobody can tell the copy from the original.
#include <numeric>

#include "passes/cuda_nodes.h"
#include "passes/passes.h"

namespace polytrace::passes {
namespace {

bool only_copies(const Tape& tape, const Node& node, Suits suits) {
  const bool by_one = (is(node, "aten::div.Tensor") || is(node, "aten::mul.Tensor") ||
                       is(node, "aten::div.Scalar") || is(node, "aten::mul.Scalar")) &&
                      is_number(node.arguments[1], 1);
  if ((!by_one && !is(node, "aten::contiguous")) || node.arguments[0].value() == ir::kNoValue) {
    return false;
  }
  const ir::Value& source = tape.values[node.arguments[0].value()];
  if (source.dtype != tape.values[node.results[0].value()].dtype || source.dtype == at::kBool ||
      c10::isComplexType(source.dtype) || !is_dense(source)) {
    return false;
  }
  // Only polytrace's own kernels are known to be as fast on the layout that the model left behind.
  return by_one || (suits(tape, node) && source.rank() == 4 && source.strides[1] == 1);
}

int drop_copies_where(Tape& tape, Suits suits) {
  Analysis analysis(tape);
  std::vector<ValueId> source_of(tape.values.size());
  std::iota(source_of.begin(), source_of.end(), 0);
  for (Node& node : tape.nodes) {
    redirect(node.arguments, source_of);
    if (!only_copies(tape, node, suits)) continue;
    const ValueId source = node.arguments[0].value();
    const ValueId copy = node.results[0].value();
    if (!analysis.is_stable(source) || analysis.keeps_layout(copy)) continue;
    source_of[copy] = source;
    analysis.drop(node);
  }
  return analysis.sweep();
}

}  // namespace

int drop_copies(Tape& tape) { return drop_copies_where(tape, suits_own_kernels); }
int drop_cuda_copies(Tape& tape) { return drop_copies_where(tape, suits_cuda_kernels); }

}  // namespace polytrace::passes
