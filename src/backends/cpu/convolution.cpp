#include "backends/cpu/convolution.h"

#include <initializer_list>

#include "backends/cpu/algorithms.h"
#include "backends/cpu/processor.h"

namespace polytrace::cpu {

bool applies(Algorithm algorithm, const Convolution& conv) {
  if (algorithm == Algorithm::kDirect) return true;
  if (algorithm == Algorithm::kBFloat16Pairs) {
    return processor().bfloat16_pairs && conv.input.type == Element::kBFloat16 &&
           conv.weight.type == Element::kBFloat16 && conv.time.kernel == 1 &&
           conv.channels % 2 == 0;
  }
  const auto fits = [&](const Axis& axis) {
    const bool doubled = conv.upsampled && axis.image == 2 * axis.source && axis.padding == 1;
    return axis.kernel == 3 && axis.stride == 1 &&
           (algorithm != Algorithm::kWinogradUpsampled || doubled);
  };
  return fits(conv.y) && fits(conv.x);
}

Algorithm choose_algorithm(const Convolution& conv) {
  Algorithm best = Algorithm::kDirect;
  double fewest_cycles = direct_cycles(conv);
  for (const Algorithm algorithm : {Algorithm::kBFloat16Pairs, Algorithm::kWinograd2x2,
                                    Algorithm::kWinograd4x4, Algorithm::kWinogradUpsampled}) {
    if (!applies(algorithm, conv)) continue;
    const double cycles = algorithm == Algorithm::kBFloat16Pairs ? pair_cycles(conv)
                                                                 : winograd_cycles(conv, algorithm);
    if (cycles < fewest_cycles) {
      best = algorithm;
      fewest_cycles = cycles;
    }
  }
  return best;
}

void convolve(const Convolution& conv, Algorithm algorithm) {
  if (algorithm == Algorithm::kDirect) return convolve_directly(conv, {0, conv.filters});
  if (algorithm == Algorithm::kBFloat16Pairs) return convolve_in_pairs(conv);
  const Doubts doubts = convolve_by_winograd(conv, algorithm);
  const bool all_filters = !doubts.filters.empty() && doubts.filters[0].count == conv.filters;
  if (!doubts.pixels.empty() && !all_filters) convolve_pixels_directly(conv, doubts.pixels);
  for (const Range filters : doubts.filters) convolve_directly(conv, filters);
}

}  // namespace polytrace::cpu
