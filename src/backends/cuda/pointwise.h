// Kernels in which each result depends on a few inputs. See launch.h for how they are written.
#pragma once

#include <cmath>

#include "backends/cuda/packs.h"

namespace polytrace::cuda {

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

  template <class T, int N, class Fp8>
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

  template <class T, int N, class Fp8>
  POLYTRACE_DEVICE void run(int /*phase*/, const Thread& thread) const {
    constexpr float kRootOfHalf = 0.70710678F;
    const Tiling::Share share = tiling.share_of(thread);
    for (int64_t row = share.first; row < share.end; row += tiling.down) {
      const int64_t offset = tiling.offset(share, row);
      const int64_t source = 2 * offset - share.column;
      Floats<N> values = load<T, N>(input, source);
      const Floats<N> gates = load<T, N>(input, source + tiling.width);
      POLYTRACE_UNROLL
      for (int i = 0; i < N; ++i) {
        values.at[i] *= 0.5F * gates.at[i] * (1 + erff(gates.at[i] * kRootOfHalf));
      }
      store<T>(output, offset, values);
    }
  }
};

}  // namespace polytrace::cuda
