// Lets a convolution read the small image in place of its nearest upsampling to 2n or 2n - 1.
#include <algorithm>

#include "passes/cuda_nodes.h"
#include "passes/passes.h"
#include "passes/rounding_sensitive.h"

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

bool upsamples_by_two(const Node* up) {
  return (is(up, "aten::upsample_nearest2d.vec") || is(up, "aten::upsample_nearest2d")) &&
         std::all_of(up->arguments.begin() + 2, up->arguments.end(),
                     [](const Argument& factor) { return is_two_or_absent(factor.constant); });
}

}  // namespace

int fold_upsample(Tape& tape) {
  Analysis analysis(tape);
  for (Node& node : tape.nodes) {
    if (!is(node, "polytrace::conv2d")) continue;
    const Node* up = analysis.absorbable(node.arguments[conv::kInput], node);
    if (!upsamples_by_two(up)) continue;
    const auto& small = tape.values[up->arguments[0].value()].sizes;
    const auto& large = tape.values[up->results[0].value()].sizes;
    if (!doubles(small[2], large[2]) || !doubles(small[3], large[3]) ||
        !suits_own_kernels(tape, *up)) {
      continue;
    }
    node.arguments[conv::kUpsampled].constant = std::vector<int64_t>{large[2], large[3]};
    node.arguments[conv::kInput] = up->arguments[0];
    analysis.drop(*up);
  }
  return analysis.sweep();
}

// Only to 2n, where the padding needs no care. See backends/cuda/filters.h.
int fold_cuda_upsample(Tape& tape) {
  // With fewer, moving the larger filters would take longer than the products that are saved.
  constexpr int64_t kLeastPixels = 256;
  using namespace aten_conv;
  Analysis analysis(tape);
  const std::vector<bool> sensitive = find_rounding_sensitive(tape);
  for (Node& node : tape.nodes) {
    if (!is(node, "aten::conv2d") || !suits_cuda_kernels(tape, node)) continue;
    const std::vector<Argument> taped = node.arguments;
    const Node* up = analysis.absorbable(taped[kInput], node);
    if (!upsamples_by_two(up) || sensitive[node.results[0].value()]) continue;
    const auto& small = tape.values[up->arguments[0].value()].sizes;
    const auto& large = tape.values[up->results[0].value()].sizes;
    const auto& weight = tape.values[taped[kWeight].value()].sizes;
    if (large[2] != 2 * small[2] || large[3] != 2 * small[3] || weight[2] != 3 || weight[3] != 3 ||
        !is_all(taped[kStride], 1) || !is_all(taped[kPadding], 1) || !is_all(taped[kDilation], 1) ||
        taped[kGroups].constant.toInt() != 1 || small[0] * small[2] * small[3] < kLeastPixels) {
      continue;
    }
    node.op = find_operator("polytrace::cuda_upsample_conv2d");
    node.arguments = {up->arguments[0], taped[kWeight], or_none(taped[kBias])};
    analysis.drop(*up);
  }
  return analysis.sweep();
}

}  // namespace polytrace::passes
