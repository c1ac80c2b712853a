// Drops casts that nothing reads, such as that of a weight back to the type it is stored in.
#include "passes/analysis.h"
#include "passes/passes.h"

namespace polytrace::passes {

int drop_unused_casts(Tape& tape) {
  Analysis analysis(tape);
  for (const Node& node : tape.nodes) {
    if (node.op.operator_name().name == "aten::to" &&
        analysis.use_count(node.results[0].value()) == 0) {
      analysis.drop(node);
    }
  }
  return analysis.sweep();
}

}  // namespace polytrace::passes
