// Prepares the remaining operations for arguments whose strides are no longer the taped ones.
#include <torch/library.h>

#include "passes/analysis.h"
#include "passes/passes.h"

namespace polytrace::passes {
namespace {

at::Tensor dense_rows(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def("dense_rows(Tensor(a) tensor) -> Tensor(a)", &dense_rows);
}

int accept_any_layout(Tape& tape) {
  const Analysis analysis(tape);
  std::vector<Node> nodes;
  nodes.reserve(tape.nodes.size());
  int count = 0;
  for (Node& node : tape.nodes) {
    const bool views = is(node, "aten::view") || is(node, "aten::_unsafe_view");
    if ((views || is(node, "aten::view_as")) && !analysis.keeps_layout(node.arguments[0].value())) {
      node.op = find_operator(views ? "aten::reshape" : "aten::reshape_as");
      ++count;
    }
    // Given other rows, attention would leave its fused kernel for one of quadratic memory.
    for (size_t i = 0; i < 3 && is(node, "aten::scaled_dot_product_attention"); ++i) {
      const ValueId id = node.arguments[i].value();
      if (analysis.keeps_layout(id) || tape.values[id].strides.back() != 1) continue;
      const Argument dense = Argument::of_value(add_value(tape, ir::Metadata(tape.values[id])));
      nodes.push_back({find_operator("polytrace::dense_rows"), {node.arguments[i]}, {dense}});
      nodes.back().modes = node.modes;
      node.arguments[i] = dense;
      ++count;
    }
    nodes.push_back(std::move(node));
  }
  tape.nodes = std::move(nodes);
  return count;
}

}  // namespace polytrace::passes
