// How the convolution algorithms read pixels and weights.
#if defined(POLYTRACE_OPERANDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef POLYTRACE_OPERANDS_INL_H
#undef POLYTRACE_OPERANDS_INL_H
#else
#define POLYTRACE_OPERANDS_INL_H
#endif

#include "kernels/cpu/convolution.h"
#include "kernels/cpu/lookahead.h"
#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::kernels::cpu::HWY_NAMESPACE {

// What `read_pixels` costs for each vector.
inline double read_cycles(const Convolution& conv) { return conv.silu ? 8 : 2; }

// Writes some channels of a run of pixels, as the kernel sees them: after the affine map and the
// upsampling, and zero outside the image. It may overwrite the vector that follows each pixel.
inline void read_pixels(const Convolution& conv, int64_t sample, int64_t y, Range columns,
                        Range channels, float* to, int64_t to_stride) {
  const int halving = conv.upsampled ? 1 : 0;
  const int64_t width = y >= 0 && y < conv.y.image ? conv.x.image : 0;
  const int64_t row = (sample * conv.y.source + (y >> halving)) * conv.x.source;
  const int64_t count = channels.count;
  for (int64_t x = columns.first; x < columns.end(); ++x, to += to_stride) {
    if (x < 0 || x >= width) {
      for (int64_t i = 0; i < count; i += kLanes) store(splat(0), to + i);
      continue;
    }
    const float* from = conv.input + (row + (x >> halving)) * conv.channels + channels.first;
    if (count % kLanes != 0) store(splat(0), to + count / kLanes * kLanes);
    if (conv.affine != nullptr) {
      const float* scale = conv.affine + sample * 2 * conv.channels + channels.first;
      scale_and_shift(from, scale, scale + conv.channels, conv.silu, count, to);
    } else {
      int64_t i = 0;
      for (; i + kLanes <= count; i += kLanes) store(load(from + i), to + i);
      for (; i < count; ++i) to[i] = from[i];
    }
  }
}

// Transposes some weights to [tap, channel, filter], the filters padded to whole vectors.
inline void pack_weights(const Convolution& conv, Range filters, Range channels, float* to) {
  const int64_t taps = conv.taps();
  const int64_t filter_stride = conv.channels * taps;
  const int64_t width = round_up(filters.count, kLanes);
  const int64_t tap_stride = channels.count * width;
  for (int64_t lane = 0; lane < filters.count; lane += kLanes) {
    const float* from = conv.weight + (filters.first + lane) * filter_stride;
    const int64_t rows = filters.count - lane;
    float* next = to + lane;
    if (conv.weight_channels_last || taps == 1) {
      for (int64_t tap = 0; tap < taps; ++tap) {
        for_each_column(from + tap * conv.channels + channels.first, filter_stride, rows,
                        channels.count, [&](Vector column) HWY_ATTR {
                          store(column, next);
                          next += width;
                        });
      }
    } else {
      int64_t offset = 0;
      for_each_column(from + channels.first * taps, filter_stride, rows, channels.count * taps,
                      [&](Vector column) HWY_ATTR {
                        store(column, next + offset);
                        offset += tap_stride;
                        if (offset == taps * tap_stride) {
                          offset = 0;
                          next += width;
                        }
                      });
    }
  }
}

inline void expect_weights(const Convolution& conv, Range filters, Range channels,
                           Lookahead& lookahead) {
  const int64_t runs = conv.weight_channels_last ? conv.taps() : 1;
  const int64_t floats = conv.taps() / runs;  // of one channel in one run
  for (int64_t run = filters.first * runs; run < filters.end() * runs; ++run) {
    lookahead.add(conv.weight + (run * conv.channels + channels.first) * floats,
                  channels.count * floats);
  }
}

}  // namespace polytrace::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
