// Channels-last group normalization in three launches, with no atomics, so that the same input
// always gives the same bits. See launch.h for how kernels are written.
#pragma once

#include <cmath>

#include "backends/cuda/pointwise.h"

namespace polytrace::cuda {

// For each chunk of pixels and each channel, the mean and the sum of squared deviations from it.
struct ChannelMoments {
  static constexpr int kPhases = 2;
  static constexpr int kSharedFloats = 2 * kThreads * (kPackBytes / 2);

  Tiling tiling;
  const void* input;
  float* moments;  // [batch, chunks, 2, channels]

  int64_t blocks() const { return tiling.blocks(); }

  template <class T, int N, class Types>
  POLYTRACE_DEVICE void run(int phase, const Thread& thread) const {
    const Tiling::Share share = tiling.share_of(thread);
    if (share.first >= share.end || (phase == 1 && thread.index >= tiling.across)) return;
    // Sums are taken about the chunk's first pixel, since a large mean would cancel them.
    const Floats<N> pivot =
        load<T, N>(input, tiling.offset(share, share.chunk * tiling.chunk_rows));
    const auto shared = [&](int level, int i) -> float& {
      return thread.shared[i * kThreads + level * tiling.across + thread.index];
    };
    Floats<N> sums{};
    Floats<N> squares{};
    if (phase == 0) {
      POLYTRACE_UNROLL_4
      for (int64_t row = share.first; row < share.end; row += tiling.down) {
        const Floats<N> values = load<T, N>(input, tiling.offset(share, row));
        POLYTRACE_UNROLL
        for (int i = 0; i < N; ++i) {
          const float deviation = values.at[i] - pivot.at[i];
          sums.at[i] += deviation;
          squares.at[i] += deviation * deviation;
        }
      }
      POLYTRACE_UNROLL
      for (int i = 0; i < N; ++i) {
        shared(0, i) = sums.at[i];
        shared(0, N + i) = squares.at[i];
      }
      return;
    }
    const int64_t count = tiling.rows_in(share.chunk);
    for (int level = 0; level < tiling.down && level < count; ++level) {
      POLYTRACE_UNROLL
      for (int i = 0; i < N; ++i) {
        sums.at[i] += shared(level, i);
        squares.at[i] += shared(level, N + i);
      }
    }
    POLYTRACE_UNROLL
    for (int i = 0; i < N; ++i) {
      const float excess = sums.at[i] / static_cast<float>(count);
      squares.at[i] -= sums.at[i] * excess;
      sums.at[i] = pivot.at[i] + excess;
    }
    const int64_t offset = (share.sample * tiling.chunks + share.chunk) * 2 * tiling.width;
    store<float>(moments, offset + share.column, sums);
    store<float>(moments, offset + tiling.width + share.column, squares);
  }
};

// Joins the moments of one group in each block, as if `biases` had been added to the input.
struct GroupAffine {
  static constexpr int kPhases = 5;
  static constexpr int kFanIn = 16;
  static constexpr int kSharedFloats = kThreads + 2 * kFanIn;
  static_assert(kFanIn * kFanIn == kThreads);

  Tiling tiling;  // that of ChannelMoments
  int64_t groups;
  const float* moments;
  Biases biases;
  const void* weight;  // may be null
  const void* shift;   // may be null
  float eps;
  float* affine;  // [batch, 2, channels]: the scales, then the shifts

  int64_t blocks() const { return tiling.batch * groups; }

  template <class T, int N, class Types>
  POLYTRACE_DEVICE void run(int phase, const Thread& thread) const {
    float* const sums = thread.shared + kThreads;
    float* const squares = sums + kFanIn;
    if (phase == 1 || phase == 3) {
      if (thread.index >= kFanIn) return;
      (phase == 1 ? sums : squares)[thread.index] =
          sum_of(thread.shared + int64_t{thread.index} * kFanIn, kFanIn);
      return;
    }
    const int64_t sample = thread.block / groups;
    const int64_t members = tiling.width / groups;
    const int64_t first = thread.block % groups * members;
    const auto count = static_cast<float>(tiling.rows * members);
    const float mean = phase == 0 ? 0 : sum_of(sums, kFanIn) / count;
    if (phase == 4) {
      const float variance = sum_of(squares, kFanIn) / count;
      const float inverse = 1 / sqrtf((variance < 0 ? 0 : variance) + eps);
      for (int64_t channel = first + thread.index; channel < first + members; channel += kThreads) {
        const float scale = load_or<T, 1>(1, weight, channel).at[0] * inverse;
        const float centre = mean - biases.at<T, 1>(sample, channel).at[0];
        affine[2 * sample * tiling.width + channel] = scale;
        affine[(2 * sample + 1) * tiling.width + channel] =
            load_or<T, 1>(0, shift, channel).at[0] - centre * scale;
      }
      return;
    }
    float total = 0;
    for (int64_t entry = thread.index; entry < tiling.chunks * members; entry += kThreads) {
      const int64_t chunk = entry / members;
      const int64_t channel = first + entry - chunk * members;
      const float* own = moments + (sample * tiling.chunks + chunk) * 2 * tiling.width + channel;
      const float deviation = own[0] + biases.at<T, 1>(sample, channel).at[0] - mean;
      const float weighted = deviation * static_cast<float>(tiling.rows_in(chunk));
      total += phase == 0 ? weighted : own[tiling.width] + weighted * deviation;
    }
    thread.shared[thread.index] = total;
  }
};

struct ApplyAffine : OnePhase {
  const void* input;
  const float* affine;
  bool silu;
  void* output;

  static POLYTRACE_DEVICE float activate(float x) {
#ifdef __CUDACC__
    return __fdividef(x, 1 + __expf(-x));  // the exact forms would take longer than the memory
#else
    return x / (1 + expf(-x));
#endif
  }

  template <class T, int N, class Types>
  POLYTRACE_DEVICE void run(int /*phase*/, const Thread& thread) const {
    const Tiling::Share share = tiling.share_of(thread);
    if (share.first >= share.end) return;
    const int64_t own = 2 * share.sample * tiling.width + share.column;
    const Floats<N> scales = load<float, N>(affine, own);
    const Floats<N> shifts = load<float, N>(affine, own + tiling.width);
    for (int64_t row = share.first; row < share.end; row += tiling.down) {
      const int64_t offset = tiling.offset(share, row);
      Floats<N> values = load<T, N>(input, offset);
      POLYTRACE_UNROLL
      for (int i = 0; i < N; ++i) {
        const float normal = values.at[i] * scales.at[i] + shifts.at[i];
        values.at[i] = silu ? activate(normal) : normal;
      }
      store<T>(output, offset, values);
    }
  }
};

}  // namespace polytrace::cuda
