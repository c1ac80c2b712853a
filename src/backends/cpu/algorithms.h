// The algorithms behind `convolve`, each with an estimate of its cycles on one core.
#pragma once

#include <span>
#include <vector>

#include "backends/cpu/convolution.h"
#include "backends/cpu/integers.h"

namespace polytrace::cpu {

double direct_cycles(const Convolution& conv);
void convolve_directly(const Convolution& conv, Range filters);

// Only the output's pixels with these indices.
void convolve_pixels_directly(const Convolution& conv, std::span<const int64_t> pixels);

// As a linear layer over patches in bfloat16, which reads the weights as they lie.
double pair_cycles(const Convolution& conv);
void convolve_in_pairs(const Convolution& conv);

double winograd_cycles(const Convolution& conv, Algorithm algorithm);

// The outputs that Winograd leaves to be computed directly. doubts-inl.h says which and why.
struct Doubts {
  std::vector<int64_t> pixels;  // in every filter
  std::vector<Range> filters;   // at every pixel
};

[[nodiscard]] Doubts convolve_by_winograd(const Convolution& conv, Algorithm algorithm);

}  // namespace polytrace::cpu
