// How the convolution algorithms read pixels and weights.
#if defined(POLYTRACE_OPERANDS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef POLYTRACE_OPERANDS_INL_H
#undef POLYTRACE_OPERANDS_INL_H
#else
#define POLYTRACE_OPERANDS_INL_H
#endif

#include "backends/cpu/convolution.h"
#include "backends/cpu/elements-inl.h"
#include "backends/cpu/lookahead.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {

// What `read_pixels` costs for each vector.
inline double read_cycles(const Convolution& conv) { return conv.silu ? 8 : 2; }

// Copies whole vectors, except at the very end of the frame. `map` changes each of them.
template <class T, class Map>
HWY_INLINE void copy_pixels(const Convolution& conv, int64_t channels, const T* row,
                            const T* input_end, Range columns, int64_t count, float* to,
                            int64_t to_stride, const Map& map) {
  const int halving = conv.upsampled ? 1 : 0;
  const int64_t next_row = conv.x.source * channels;
  for (int64_t x = columns.first; x < columns.end(); ++x, to += to_stride) {
    const T* from = row + (x >> halving) * channels;
    for_each_vector(count, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
      __builtin_prefetch(from + next_row + i, 0, 2);
      const Vector value = load(from + i, lanes == kLanes ? lanes : input_end - from - i);
      store(map(value, i, lanes), to + i);
    });
  }
}

// Calls `visit(tap, within, offset)` for the part of `channels` that lies in each frame.
HWY_INLINE void for_each_frame(const Convolution& conv, Range channels, const auto& visit) {
  const int64_t width = conv.frame_channels();
  for (int64_t at = channels.first; at < channels.end();) {
    const Range within{at % width, std::min(width - at % width, channels.end() - at)};
    visit(at / width, within, at - channels.first);
    at += within.count;
  }
}

// `read_pixels` for one frame, of `width` channels.
template <class T>
HWY_INLINE void read_frame(const Convolution& conv, int64_t sample, const T* frame, int64_t width,
                           int64_t y, Range columns, Range channels, float* to, int64_t to_stride) {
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
  const T* row = frame + (conv.upsampled ? y / 2 : y) * conv.x.source * width + channels.first;
  const T* end = frame + conv.y.source * conv.x.source * width;
  const auto copy = [&](const auto& map) POLYTRACE_INLINE {
    copy_pixels(conv, width, row, end, inside, count, to + (first - columns.first) * to_stride,
                to_stride, map);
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

// Writes some channels of a run of pixels, as the kernel sees them: after the affine map and the
// upsampling, and zero outside the image. A pixel's last vector is written whole, and may end in
// values of no meaning.
template <class T>
HWY_NOINLINE void read_pixels(const Convolution& conv, const T* input, int64_t sample, int64_t y,
                              Range columns, Range channels, float* to, int64_t to_stride) {
  if (conv.time.frames == nullptr) {
    const T* image = input + sample * conv.y.source * conv.x.source * conv.channels;
    return read_frame(conv, sample, image, conv.channels, y, columns, channels, to, to_stride);
  }
  // What is written past a pixel's end must not fall on what the next has already.
  const int64_t width = conv.frame_channels();
  const int64_t step = (width | channels.first | channels.count) % kLanes == 0 ? columns.count : 1;
  for (int64_t x = 0; x < columns.count; x += step) {
    for_each_frame(conv, channels, [&](int64_t tap, Range within, int64_t offset) HWY_ATTR {
      read_frame(conv, sample, conv.frame(sample, tap).as<T>(), width, y, {columns.first + x, step},
                 within, to + x * to_stride + offset, to_stride);
    });
  }
}

HWY_INLINE void read_pixels(const Convolution& conv, int64_t sample, int64_t y, Range columns,
                            Range channels, float* to, int64_t to_stride) {
  with_type(conv.input, [&](const auto* input) POLYTRACE_INLINE {
    read_pixels(conv, input, sample, y, columns, channels, to, to_stride);
  });
}

// One channel's taps lie together, but apart from the next channel's. They are read in whole groups
// of four, with some that belong to another moment.
template <class T>
void pack_weights_in_time(const Convolution& conv, const T* weights, Range filters, Range channels,
                          float* to) {
  const int64_t taps = conv.taps();
  const int64_t filter_stride = conv.frame_channels() * conv.time.kernel * taps;
  const int64_t read = std::min(round_up(taps, 4), filter_stride);
  const int64_t width = round_up(filters.count, kLanes);
  const int64_t tap_stride = channels.count * width;
  for (int64_t lane = 0; lane < filters.count; lane += kLanes) {
    const T* from = weights + (filters.first + lane) * filter_stride;
    for_each_frame(conv, channels, [&](int64_t moment, Range within, int64_t offset) HWY_ATTR {
      for (int64_t i = 0; i < within.count; ++i) {
        const int64_t first =
            ((within.first + i) * conv.time.kernel + conv.time.first_tap + moment) * taps;
        int64_t tap = std::min<int64_t>(filter_stride - read - first, 0);
        float* const channel = to + (offset + i) * width + lane;
        for_each_column(from + first + tap, filter_stride, filters.count - lane, read,
                        [&](Vector column) POLYTRACE_INLINE {
                          if (tap >= 0 && tap < taps) store(column, channel + tap * tap_stride);
                          ++tap;
                        });
      }
    });
  }
}

template <class T>
HWY_NOINLINE void pack_weights(const Convolution& conv, const T* weights, Range filters,
                               Range channels, float* to) {
  if (conv.time.kernel > 1) return pack_weights_in_time(conv, weights, filters, channels, to);
  const int64_t taps = conv.taps();
  const int64_t filter_stride = conv.channels * taps;
  const int64_t width = round_up(filters.count, kLanes);
  const int64_t tap_stride = channels.count * width;
  for (int64_t lane = 0; lane < filters.count; lane += kLanes) {
    const T* from = weights + (filters.first + lane) * filter_stride;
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

// Transposes some weights to [tap, channel, filter], the filters padded to whole vectors.
HWY_INLINE void pack_weights(const Convolution& conv, Range filters, Range channels, float* to) {
  with_type(conv.weight, [&](const auto* weights) POLYTRACE_INLINE {
    pack_weights(conv, weights, filters, channels, to);
  });
}

inline void expect_weights(const Convolution& conv, Range filters, Range channels,
                           Lookahead& lookahead) {
  if (conv.time.kernel > 1) {
    const int64_t size = conv.time.kernel * conv.taps();
    return for_each_frame(conv, channels, [&](int64_t /*tap*/, Range within, int64_t /*offset*/) {
      for (int64_t filter = filters.first; filter < filters.end(); ++filter)
        lookahead.add(conv.weight + (filter * conv.frame_channels() + within.first) * size,
                      within.count * size);
    });
  }
  const int64_t runs = conv.weight_channels_last ? conv.taps() : 1;
  const int64_t size = conv.taps() / runs;  // of one channel in one run
  for (int64_t run = filters.first * runs; run < filters.end() * runs; ++run) {
    lookahead.add(conv.weight + (run * conv.channels + channels.first) * size,
                  channels.count * size);
  }
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
