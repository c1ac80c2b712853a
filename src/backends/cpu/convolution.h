// Convolutions over dense channels-last images.
#pragma once

#include <cstdint>

#include "backends/cpu/elements.h"

namespace polytrace::cpu {

// The sizes along the height or the width.
struct Axis {
  int64_t source = 1;  // in memory
  int64_t image = 1;   // after upsampling
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;  // before the first pixel; that after the last follows from `output`
  int64_t output = 1;
};

// A 3-D convolution is a 2-D one whose samples are the output's frames, and whose channels are
// those of each frame under the kernel in turn. Frames of padding are left out.
struct Time {
  int64_t kernel = 1;
  int64_t first_tap = 0;
  int64_t taps = 1;
  const Source* frames = nullptr;  // [sample, tap], in the place of `input`
};

// See `conv2d` for the meaning. Optional operands are null.
struct Convolution {
  int64_t batch = 1;
  int64_t channels = 1;
  int64_t filters = 1;
  Axis y;
  Axis x;
  bool upsampled = false;
  bool silu = false;
  bool weight_channels_last = false;
  Source input;  // its type is that of the frames too
  Source weight;
  const float* affine = nullptr;
  const float* bias = nullptr;
  const float* sample_bias = nullptr;
  int64_t sample_bias_stride = 0;
  Source residual;  // of the output's type
  Target output;
  Time time;

  [[nodiscard]] int64_t taps() const { return y.kernel * x.kernel; }
  [[nodiscard]] int64_t frame_channels() const { return channels / time.taps; }
  [[nodiscard]] int64_t frame_size() const { return y.source * x.source * frame_channels(); }
  [[nodiscard]] Source frame(int64_t sample, int64_t tap) const {
    return time.frames != nullptr ? time.frames[sample * time.taps + tap]
                                  : input + sample * frame_size();
  }
  [[nodiscard]] int64_t output_pixels() const { return batch * y.output * x.output; }
};

// With the multiplications that each needs for one output of a 3x3 kernel.
enum class Algorithm : uint8_t {
  kDirect,             // 9
  kBFloat16Pairs,      // 9, two at a time
  kWinograd2x2,        // 4
  kWinograd4x4,        // 2.25
  kWinogradUpsampled,  // 1.56, where each pixel was exactly doubled
};

bool applies(Algorithm algorithm, const Convolution& conv);

// The cheapest by a model of the work. It depends on the sizes and the instruction set alone.
Algorithm choose_algorithm(const Convolution& conv);

// With any algorithm, an output's error is small beside the magnitudes in its own window, whole
// numbers and zeros are exact, and flat regions stay flat.
void convolve(const Convolution& conv, Algorithm algorithm);

}  // namespace polytrace::cpu
