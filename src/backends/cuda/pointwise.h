// Kernels in which each result depends on a few inputs. See launch.h for how they are written.
#pragma once

#include <cmath>

#include "backends/cuda/packs.h"
#include "ops/row_scales.h"

namespace polytrace::cuda {

POLYTRACE_DEVICE float gelu(float x) { return 0.5F * x * (1 + erff(x * 0.70710678F)); }

struct OnePhase {
  static constexpr int kPhases = 1;
  static constexpr int kSharedFloats = 1;

  Tiling tiling;

  int64_t blocks() const { return tiling.blocks(); }
};

struct AddBiases : OnePhase {
  const void* input;
  Biases biases;
  const void* residual;  // may be null
  void* output;

  template <class T, int N, class Types>
  POLYTRACE_DEVICE void run(int /*phase*/, const Thread& thread) const {
    const Tiling::Share share = tiling.share_of(thread);
    if (share.first >= share.end) return;
    const Floats<N> bias = biases.at<T, N>(share.sample, share.column);
    for (int64_t row = share.first; row < share.end; row += tiling.down) {
      const int64_t offset = tiling.offset(share, row);
      Floats<N> values = load<T, N>(input, offset);
      values += bias;
      if (residual != nullptr) values += load<T, N>(residual, offset);
      store<T>(output, offset, values);
    }
  }
};

// The tiling is the output's. The input's rows are twice as wide.
struct Geglu : OnePhase {
  const void* input;
  void* output;

  template <class T, int N, class Types>
  POLYTRACE_DEVICE void run(int /*phase*/, const Thread& thread) const {
    const Tiling::Share share = tiling.share_of(thread);
    for (int64_t row = share.first; row < share.end; row += tiling.down) {
      const int64_t offset = tiling.offset(share, row);
      const int64_t source = 2 * offset - share.column;
      Floats<N> values = load<T, N>(input, source);
      const Floats<N> gates = load<T, N>(input, source + tiling.width);
      POLYTRACE_UNROLL
      for (int i = 0; i < N; ++i) values.at[i] *= gelu(gates.at[i]);
      store<T>(output, offset, values);
    }
  }
};

// See `rotary` in src/ops. Of its four dimensions, the first two are the tiling's batch.
struct Rotary : OnePhase {
  struct Strides {
    int64_t outer;
    int64_t inner;
    int64_t row;
  };

  int64_t inner_size;
  bool halves;
  Operand input;
  const void* cosines;
  const void* sines;
  void* output;
  Strides of_input;
  Strides of_cosines;
  Strides of_sines;
  Strides of_output;

  template <class T, int N, class Types>
  POLYTRACE_DEVICE void run(int /*phase*/, const Thread& thread) const {
    const Tiling::Share share = tiling.share_of(thread);
    const int64_t outer = share.sample / inner_size;
    const int64_t inner = share.sample - outer * inner_size;
    const int64_t half = tiling.width / 2;
    for (int64_t row = share.first; row < share.end; row += tiling.down) {
      const auto offset = [&](const Strides& strides) {
        return outer * strides.outer + inner * strides.inner + row * strides.row + share.column;
      };
      Floats<N> values = input.at<Types, N>(offset(of_input));
      // A pack holds whole pairs of neighbours, or lies within one half.
      const bool is_apart = halves || N == 1;
      const bool is_first = halves ? share.column < half : share.column % 2 == 0;
      const int64_t reach = (halves ? half : 1) * (is_first ? 1 : -1);
      const Floats<N> others = is_apart ? input.at<Types, N>(offset(of_input) + reach) : values;
      const Floats<N> cosine = load<float, N>(cosines, offset(of_cosines));
      const Floats<N> sine = load<float, N>(sines, offset(of_sines));
      POLYTRACE_UNROLL
      for (int i = 0; i < N; ++i) {
        const float other = is_apart ? others.at[i] : others.at[(i ^ 1) % N];
        const bool negates = is_apart ? is_first : i % 2 == 0;
        values.at[i] = values.at[i] * cosine.at[i] + (negates ? -other : other) * sine.at[i];
      }
      store<T>(output, offset(of_output), values);
    }
  }
};

// ops::rotate_rows, into float32. A row has kRotatedColumns times the tiling's width, and a thread
// holds all the elements that are mixed with each other.
struct RotateRows : OnePhase {
  const void* input;
  float* output;

  template <class T, int N, class Types>
  POLYTRACE_DEVICE void run(int /*phase*/, const Thread& thread) const {
    constexpr int kCount = ops::kRotatedColumns;
    const Tiling::Share share = tiling.share_of(thread);
    for (int64_t row = share.first; row < share.end; row += tiling.down) {
      const int64_t start = row * kCount * tiling.width + share.column;
      float x[kCount];
      POLYTRACE_UNROLL
      for (int i = 0; i < kCount; ++i) x[i] = load<T, 1>(input, start + i * tiling.width).at[0];
      POLYTRACE_UNROLL
      for (int step = kCount / 4; step > 0; step /= 4) {
        POLYTRACE_UNROLL
        for (int group = 0; group < kCount / 4; ++group) {
          const int a = group / step * 4 * step + group % step;
          const float half = 0.5F * ((x[a] + x[a + step]) + (x[a + 2 * step] + x[a + 3 * step]));
          POLYTRACE_UNROLL
          for (int i = 0; i < 4; ++i) x[a + i * step] = half - x[a + i * step];
        }
      }
      POLYTRACE_UNROLL
      for (int i = 0; i < kCount; ++i) output[start + i * tiling.width] = x[i];
    }
  }
};

}  // namespace polytrace::cuda
