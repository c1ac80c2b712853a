// Kernels around cuDNN's 3x3 convolutions. See launch.h for how they are written.
//
// Doubling an image and convolving it with a 3x3 filter equals four 2x2 convolutions of the small
// image, one for each parity of an output's row and column. They run as one convolution with four
// times the filters and a padding of 1, between FoldFilters and Interleave.
#pragma once

#include "backends/cuda/pointwise.h"

namespace polytrace::cuda {

inline constexpr int kTaps = 9;

// The 3x3 taps of N neighbouring channels, from a [filters, channels, 3, 3] array.
template <class T, int N>
struct Taps {
  Floats<N> packs[kTaps];

  POLYTRACE_DEVICE Taps(const void* weight, int64_t first_channel) {
    POLYTRACE_UNROLL
    for (int i = 0; i < kTaps; ++i)
      packs[i] = load<T, N>(weight, first_channel * kTaps + int64_t{i} * N);
  }

  POLYTRACE_DEVICE Floats<N> operator[](int tap) const {
    Floats<N> values;
    POLYTRACE_UNROLL
    for (int i = 0; i < N; ++i)
      values.at[i] = packs[(i * kTaps + tap) / N].at[(i * kTaps + tap) % N];
    return values;
  }
};

// Writes [filters, 3, 3, channels]. The tiling is [1, filters, channels].
struct TransposeFilters : OnePhase {
  const void* weight;
  void* output;

  template <class T, int N, class Types>
  POLYTRACE_DEVICE void run(int /*phase*/, const Thread& thread) const {
    const Tiling::Share share = tiling.share_of(thread);
    for (int64_t filter = share.first; filter < share.end; filter += tiling.down) {
      const Taps<T, N> taps(weight, tiling.offset(share, filter));
      POLYTRACE_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        store<T>(output, (filter * kTaps + tap) * tiling.width + share.column, taps[tap]);
      }
    }
  }
};

// Writes [4 parities, filters, 2, 2, channels]. The tiling is [1, filters, channels].
struct FoldFilters : OnePhase {
  const void* weight;
  void* output;

  // Which of two small pixels a tap falls on, along one axis.
  static POLYTRACE_DEVICE int folded(int tap, int parity) {
    return (tap + parity + 1) / 2 - parity;
  }

  template <class T, int N, class Types>
  POLYTRACE_DEVICE void run(int /*phase*/, const Thread& thread) const {
    const Tiling::Share share = tiling.share_of(thread);
    for (int64_t filter = share.first; filter < share.end; filter += tiling.down) {
      const Taps<T, N> taps(weight, tiling.offset(share, filter));
      POLYTRACE_UNROLL
      for (int k = 0; k < 16; ++k) {
        const int parity = k / 4;
        const int place = k % 4;
        Floats<N> sum{};
        POLYTRACE_UNROLL
        for (int tap = 0; tap < kTaps; ++tap) {
          if (2 * folded(tap / 3, parity / 2) + folded(tap % 3, parity % 2) == place)
            sum += taps[tap];
        }
        const int64_t row = (parity * tiling.rows + filter) * 4 + place;
        store<T>(output, row * tiling.width + share.column, sum);
      }
    }
  }
};

// Reads [batch, h + 1, w + 1, 4 parities, filters] and adds the bias. The tiling is the output's,
// as [batch * 2h, 2w, filters].
struct Interleave : OnePhase {
  int64_t height;  // 2h
  const void* input;
  const void* bias;  // may be null
  void* output;

  template <class T, int N, class Types>
  POLYTRACE_DEVICE void run(int /*phase*/, const Thread& thread) const {
    const Tiling::Share share = tiling.share_of(thread);
    if (share.first >= share.end) return;
    const int64_t image = share.sample / height;
    const int64_t y = share.sample - image * height;
    const int64_t line = (image * (height / 2 + 1) + (y + 1) / 2) * (tiling.rows / 2 + 1);
    const Floats<N> shift = load_or<T, N>(0, bias, share.column);
    for (int64_t x = share.first; x < share.end; x += tiling.down) {
      const int64_t source = (line + (x + 1) / 2) * 4 + y % 2 * 2 + x % 2;
      Floats<N> values = load<T, N>(input, source * tiling.width + share.column);
      values += shift;
      store<T>(output, tiling.offset(share, x), values);
    }
  }
};

}  // namespace polytrace::cuda
