// Drops operations that returned their own argument, such as `to` and dropout in evaluation.
#include "passes/analysis.h"
#include "passes/passes.h"

namespace polytrace::passes {

int drop_no_ops(Tape& tape) {
  return static_cast<int>(std::erase_if(tape.nodes, [](const Node& node) {
    return !node.has_effect() && ir::is_aten(node.op) && node.results.size() == 1 &&
           !node.arguments.empty() && node.results[0].value() != ir::kNoValue &&
           node.results[0].value() == node.arguments[0].value();
  }));
}

}  // namespace polytrace::passes
