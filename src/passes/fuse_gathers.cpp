// Keeps a gather's result channels-last and in the arena, and adds a residual as it is stored.
// What is sent stays the same, and so does the order of the gathers.
#include "passes/analysis.h"
#include "passes/passes.h"

namespace polytrace::passes {
namespace {

constexpr const char* kFused = "polytrace::all_gather_and_add";

// The other operand, if `node` adds the result of `gather` to a tensor of the same sizes.
std::optional<Argument> addend_of(const trace::Tape& tape, const Node& node, const Node& gather) {
  if (!is(node, "aten::add.Tensor") || !is_number(node.arguments[2], 1) ||
      !suits_own_kernels(tape, node) || node.modes != gather.modes) {
    return std::nullopt;
  }
  const ir::ValueId whole = gather.results[0].value();
  for (const size_t side : {0, 1}) {
    const ir::ValueId other = node.arguments[1 - side].value();
    if (node.arguments[side].value() == whole && other != ir::kNoValue &&
        tape.values[other].sizes == tape.values[whole].sizes) {
      return node.arguments[1 - side];
    }
  }
  return std::nullopt;
}

}  // namespace

int fuse_gathers(trace::Tape& tape) {
  Analysis analysis(tape);
  int count = 0;
  // A gather may move down to its addition only if nothing with an effect lies between them.
  const Node* movable = nullptr;
  for (Node& node : tape.nodes) {
    if (is(node, "polytrace::all_gather") && suits_own_kernels(tape, node)) {
      node.op = find_operator(kFused);
      node.arguments.emplace_back();
      ++count;
      const ir::ValueId whole = node.results[0].value();
      movable = analysis.use_count(whole) == 1 && !analysis.keeps_layout(whole) ? &node : nullptr;
    } else if (node.has_effect()) {
      movable = nullptr;
    } else if (const auto addend = movable ? addend_of(tape, node, *movable) : std::nullopt) {
      node.op = movable->op;
      node.arguments = movable->arguments;
      node.arguments.back() = *addend;
      node.random = true;  // which is how a tape marks an operation that must keep its place
      analysis.drop(*std::exchange(movable, nullptr));
    }
  }
  analysis.sweep();
  return count;
}

}  // namespace polytrace::passes
