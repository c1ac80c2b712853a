// Normalizes a sum in the sweep that makes it. The sum stays, since the next residual is that.
#include "passes/cuda_nodes.h"
#include "passes/passes.h"

namespace polytrace::passes {
namespace {

bool adds_equals(const Tape& tape, const Node& node) {
  if (!is(node, "aten::add.Tensor") || !is_number(node.arguments[2], 1)) return false;
  const ValueId a = node.arguments[0].value();
  const ValueId b = node.arguments[1].value();
  return a != ir::kNoValue && b != ir::kNoValue && tape.values[a].sizes == tape.values[b].sizes &&
         suits_cuda_kernels(tape, node);
}

}  // namespace

int fuse_cuda_layer_norm(Tape& tape) {
  using namespace cuda_layer_norm;
  Analysis analysis(tape);
  std::vector<Node*> sum_of(tape.values.size());
  for (Node& node : tape.nodes) {
    if (adds_equals(tape, node)) sum_of[node.results[0].value()] = &node;
    if (!is(node, "polytrace::cuda_layer_norm")) continue;
    const ValueId input = node.arguments[kInput].value();
    Node* add = sum_of[input];
    // The norm moves up to the sum, so all that it reads must be there already, and stay the same.
    bool movable = add != nullptr && add->modes == node.modes && analysis.is_stable(input);
    ir::for_each_value(std::span(node.arguments).subspan(kWeight), [&](ValueId id) {
      movable =
          movable && analysis.is_stable(id) && tape.values[id].origin != ir::Value::Origin::Result;
    });
    if (!movable) continue;
    node.arguments[kInput] = add->arguments[0];
    node.arguments[kResidual] = add->arguments[1];
    node.results[0] = add->results[0];
    *add = node;
    sum_of[input] = nullptr;
    analysis.drop(node);
  }
  return analysis.sweep();
}

}  // namespace polytrace::passes
