#include "backends/cpu/convolution.h"

#include <algorithm>
#include <initializer_list>

#include "backends/cpu/algorithms.h"

namespace polytrace::cpu {
namespace {

// A pixel whose channels are all zero marks a mask or a masked image. Nearly every other pixel is
// passed over at its first channel.
bool has_blank_pixel(const Convolution& conv) {
  const float* const end = conv.input + conv.batch * conv.y.source * conv.x.source * conv.channels;
  for (const float* pixel = conv.input; pixel != end; pixel += conv.channels) {
    if (std::all_of(pixel, pixel + conv.channels, [](float value) { return value == 0; }))
      return true;
  }
  return false;
}

}  // namespace

bool applies(Algorithm algorithm, const Convolution& conv) {
  if (algorithm == Algorithm::kDirect) return true;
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
  for (const Algorithm algorithm :
       {Algorithm::kWinograd2x2, Algorithm::kWinograd4x4, Algorithm::kWinogradUpsampled}) {
    if (!applies(algorithm, conv)) continue;
    const double cycles = winograd_cycles(conv, algorithm);
    if (cycles < fewest_cycles) {
      best = algorithm;
      fewest_cycles = cycles;
    }
  }
  // Winograd would leave rounding noise where eager has exact zeros, which models go on to test.
  if (best != Algorithm::kDirect && conv.affine == nullptr && conv.input != nullptr &&
      has_blank_pixel(conv)) {
    return Algorithm::kDirect;
  }
  return best;
}

void convolve(const Convolution& conv, Algorithm algorithm) {
  // Only the direct algorithm spreads NaN and infinity as eager does.
  if (algorithm == Algorithm::kDirect || !convolve_by_winograd(conv, algorithm)) {
    convolve_directly(conv);
  }
}

}  // namespace polytrace::cpu
