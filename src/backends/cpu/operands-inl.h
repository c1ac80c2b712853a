// How the convolution algorithms read pixels and weights.
#if defined(POLYTRACE_OPERANDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef POLYTRACE_OPERANDS_INL_H
#undef POLYTRACE_OPERANDS_INL_H
#else
#define POLYTRACE_OPERANDS_INL_H
#endif

#include "backends/cpu/convolution.h"
#include "backends/cpu/lookahead.h"
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {

// What `read_pixels` costs for each vector.
inline double read_cycles(const Convolution& conv) { return conv.silu ? 8 : 2; }

// Copies whole vectors, except at the very end of the input. `map` changes each of them.
template <class Map>
HWY_INLINE void copy_pixels(const Convolution& conv, const float* row, Range columns, int64_t count,
                            float* to, int64_t to_stride, const Map& map) {
  const int halving = conv.upsampled ? 1 : 0;
  const int64_t channels = conv.channels;
  const int64_t next_row = conv.x.source * channels;
  const float* const input_end = conv.input + conv.batch * conv.y.source * next_row;
  for (int64_t x = columns.first; x < columns.end(); ++x, to += to_stride) {
    const float* from = row + (x >> halving) * channels;
    for_each_vector(count, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
      __builtin_prefetch(from + next_row + i, 0, 2);
      const Vector value = load(from + i, lanes == kLanes ? lanes : input_end - from - i);
      store(map(value, i, lanes), to + i);
    });
  }
}

// Writes some channels of a run of pixels, as the kernel sees them: after the affine map and the
// upsampling, and zero outside the image. A pixel's last vector is written whole, and may end in
// values of no meaning.
inline void read_pixels(const Convolution& conv, int64_t sample, int64_t y, Range columns,
                        Range channels, float* to, int64_t to_stride) {
  const int64_t count = channels.count;
  const auto write_zeros = [&](int64_t begin, int64_t end) POLYTRACE_INLINE {
    for (int64_t x = begin; x < end; ++x) {
      float* pixel = to + (x - columns.first) * to_stride;
      for (int64_t i = 0; i < count; i += kLanes) store(splat(0), pixel + i);
    }
  };
  const int64_t first = std::max<int64_t>(columns.first, 0);
  const Range inside{first, std::min(columns.end(), conv.x.image) - first};
  if (y < 0 || y >= conv.y.image || inside.count <= 0)
    return write_zeros(columns.first, columns.end());

  write_zeros(columns.first, first);
  const int64_t source_row = sample * conv.y.source + (conv.upsampled ? y / 2 : y);
  const float* row = conv.input + source_row * conv.x.source * conv.channels + channels.first;
  const auto copy = [&](const auto& map) POLYTRACE_INLINE {
    copy_pixels(conv, row, inside, count, to + (first - columns.first) * to_stride, to_stride, map);
  };
  if (conv.affine == nullptr) {
    copy([](Vector x, int64_t /*channel*/, int64_t /*lanes*/) POLYTRACE_INLINE { return x; });
  } else {
    const float* scale = conv.affine + sample * 2 * conv.channels + channels.first;
    const float* shift = scale + conv.channels;
    const bool with_silu = conv.silu;
    copy([=](Vector x, int64_t channel, int64_t lanes) POLYTRACE_INLINE {
      x = hn::MulAdd(x, load(scale + channel, lanes), load(shift + channel, lanes));
      return with_silu ? silu(x) : x;
    });
  }
  write_zeros(inside.end(), columns.end());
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
                        channels.count, [&](Vector column) POLYTRACE_INLINE {
                          store(column, next);
                          next += width;
                        });
      }
    } else {
      int64_t offset = 0;
      for_each_column(from + channels.first * taps, filter_stride, rows, channels.count * taps,
                      [&](Vector column) POLYTRACE_INLINE {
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

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
