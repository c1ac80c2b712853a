// Lets a convolution do the zero padding before it, one-sided or not.
#include <algorithm>

#include "passes/analysis.h"
#include "passes/passes.h"

namespace polytrace::passes {
namespace {

bool pads_with_zeros(const Node* node) {
  if (is(node, "aten::constant_pad_nd")) return is_number(node->arguments[2], 0);
  return is(node, "aten::pad") && node->arguments[2].constant.toStringRef() == "constant" &&
         (is_none(node->arguments[3]) || is_number(node->arguments[3], 0));
}

}  // namespace

int fold_padding(Tape& tape) {
  Analysis analysis(tape);
  for (Node& node : tape.nodes) {
    if (!is(node, "polytrace::conv2d")) continue;
    const Node* pad = analysis.absorbable(node.arguments[conv::kInput], node);
    if (!pads_with_zeros(pad) || !suits_own_kernels(tape, *pad)) continue;
    std::vector<int64_t> sides = pad->arguments[1].constant.toIntVector();
    if (sides.size() > 4 || std::ranges::any_of(sides, [](int64_t side) { return side < 0; })) {
      continue;
    }
    sides.resize(4);  // left, right, top, bottom
    const auto own = node.arguments[conv::kPadding].constant.toDimVector();
    node.arguments[conv::kPadding].constant = std::vector<int64_t>{
        own[0] + sides[2], own[1] + sides[3], own[2] + sides[0], own[3] + sides[1]};
    node.arguments[conv::kInput] = pad->arguments[0];
    analysis.drop(*pad);
  }
  return analysis.sweep();
}

}  // namespace polytrace::passes
