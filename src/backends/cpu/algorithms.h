// The algorithms behind `convolve`, each with an estimate of its cycles on one core.
#pragma once

#include "backends/cpu/convolution.h"

namespace polytrace::cpu {

double direct_cycles(const Convolution& conv);
void convolve_directly(const Convolution& conv);

double winograd_cycles(const Convolution& conv, Algorithm algorithm);

// False if it met a value that is not finite, which it spreads over a whole tile.
[[nodiscard]] bool convolve_by_winograd(const Convolution& conv, Algorithm algorithm);

}  // namespace polytrace::cpu
