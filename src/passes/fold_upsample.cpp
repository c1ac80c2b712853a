// Lets a convolution read the small image in place of its nearest upsampling to 2n or 2n - 1.
#include <algorithm>

#include "passes/analysis.h"
#include "passes/passes.h"

namespace polytrace::passes {
namespace {

// To 2n - 1, pixel i reads floor(i * n / (2n - 1)), which is i / 2. PyTorch computes that in
// float32, whose error stays below the margin of 1 / (2n - 1) up to about n = 2000.
constexpr int64_t kLargestOddSide = 1024;

bool doubles(int64_t from, int64_t to) {
  return to == 2 * from || (to == 2 * from - 1 && from <= kLargestOddSide);
}

// Any other factor gives other pixels, even where it rounds to the same size.
bool is_two_or_absent(const c10::IValue& factor) {
  if (factor.isList()) return std::ranges::all_of(factor.toListRef(), is_two_or_absent);
  return factor.isNone() || factor.toDouble() == 2;
}

}  // namespace

int fold_upsample(Tape& tape) {
  Analysis analysis(tape);
  for (Node& node : tape.nodes) {
    if (!is(node, "polytrace::conv2d")) continue;
    const Node* up = analysis.absorbable(node.arguments[conv::kInput], node);
    if (!is(up, "aten::upsample_nearest2d.vec") && !is(up, "aten::upsample_nearest2d")) continue;
    const auto& small = tape.values[up->arguments[0].value()].sizes;
    const auto& large = tape.values[up->results[0].value()].sizes;
    if (!doubles(small[2], large[2]) || !doubles(small[3], large[3]) ||
        !std::all_of(up->arguments.begin() + 2, up->arguments.end(),
                     [](const Argument& factor) { return is_two_or_absent(factor.constant); }) ||
        !suits_own_kernels(tape, *up)) {
      continue;
    }
    node.arguments[conv::kUpsampled].constant = std::vector<int64_t>{large[2], large[3]};
    node.arguments[conv::kInput] = up->arguments[0];
    analysis.drop(*up);
  }
  return analysis.sweep();
}

}  // namespace polytrace::passes
