// Kernels that first reduce each row and then map it. See launch.h for how they are written.
#pragma once

#include <cmath>

#include "backends/cuda/packs.h"
#include "ops/row_scales.h"

namespace polytrace::cuda {

// Normalizes `input + residual`, which it also writes to `sum`. Both are null for a plain norm.
struct LayerNorm {
  static constexpr int kPhases = 3;
  static constexpr int kSharedFloats = 2 * kThreads;

  RowTiling tiling;
  const void* input;
  const void* residual;
  const void* weight;  // may be null
  const void* shift;   // may be null
  float eps;
  void* sum;
  void* output;

  int64_t blocks() const { return tiling.blocks(); }

  template <class T, int N, class Types>
  POLYTRACE_DEVICE void run(int phase, const Thread& thread) const {
    const RowTiling::Share share = tiling.share_of(thread);
    if (share.row >= tiling.rows) return;
    const auto average = [&](int slot) {
      return sum_of(thread.shared + slot + share.leader, RowTiling::kLanes) /
             static_cast<float>(tiling.width);
    };
    const float mean = phase == 0 ? 0 : average(0);
    const float inverse = phase == 2 ? 1 / sqrtf(average(kThreads) + eps) : 0;
    float total = 0;
    for (int64_t column = share.first; column < tiling.width; column += share.step) {
      const int64_t offset = share.start + column;
      Floats<N> values = load<T, N>(phase == 0 || sum == nullptr ? input : sum, offset);
      if (phase == 0 && sum != nullptr) {
        values += load<T, N>(residual, offset);
        store<T>(sum, offset, values);
      }
      if (phase < 2) {
        POLYTRACE_UNROLL
        for (int i = 0; i < N; ++i) {
          const float deviation = static_cast<float>(T(values.at[i])) - mean;
          total += phase == 0 ? deviation : deviation * deviation;
        }
        continue;
      }
      const Floats<N> scales = load_or<T, N>(1, weight, column);
      const Floats<N> shifts = load_or<T, N>(0, shift, column);
      POLYTRACE_UNROLL
      for (int i = 0; i < N; ++i) {
        values.at[i] = (values.at[i] - mean) * inverse * scales.at[i] + shifts.at[i];
      }
      store<T>(output, offset, values);
    }
    if (phase < 2) thread.shared[phase * kThreads + thread.index] = total;
  }
};

struct RmsNorm {
  static constexpr int kPhases = 2;
  static constexpr int kSharedFloats = kThreads;

  RowTiling tiling;
  Operand input;
  Operand weight;  // may be null
  float eps;
  void* output;

  int64_t blocks() const { return tiling.blocks(); }

  template <class T, int N, class Types>
  POLYTRACE_DEVICE void run(int phase, const Thread& thread) const {
    const RowTiling::Share share = tiling.share_of(thread);
    if (share.row >= tiling.rows) return;
    float total = phase == 0 ? 0 : sum_of(thread.shared + share.leader, RowTiling::kLanes);
    const float inverse = 1 / sqrtf(total / static_cast<float>(tiling.width) + eps);
    for (int64_t column = share.first; column < tiling.width; column += share.step) {
      Floats<N> values = input.at<Types, N>(share.start + column);
      if (phase == 0) {
        POLYTRACE_UNROLL
        for (int i = 0; i < N; ++i) total += values.at[i] * values.at[i];
        continue;
      }
      const Floats<N> scales =
          weight.data != nullptr ? weight.at<Types, N>(column) : load_or<T, N>(1, nullptr, 0);
      POLYTRACE_UNROLL
      for (int i = 0; i < N; ++i) values.at[i] = values.at[i] * inverse * scales.at[i];
      store<T>(output, share.start + column, values);
    }
    if (phase == 0) thread.shared[thread.index] = total;
  }
};

// Unlike fmaxf, it keeps a NaN.
POLYTRACE_DEVICE float larger(float a, float b) { return b > a || b != b ? b : a; }

// Divides each row by its scale and rounds it to float8_e4m3fn or int8.
struct QuantizeRows {
  static constexpr int kPhases = 2;
  static constexpr int kSharedFloats = kThreads;

  RowTiling tiling;
  const void* input;
  float* scales;
  void* output;
  bool to_int8 = false;

  int64_t blocks() const { return tiling.blocks(); }

  template <class T, int N, class Types>
  POLYTRACE_DEVICE void run(int phase, const Thread& thread) const {
    const RowTiling::Share share = tiling.share_of(thread);
    if (share.row >= tiling.rows) return;
    float largest = ops::kLeastMagnitude;
    for (int lane = 0; phase == 1 && lane < RowTiling::kLanes; ++lane) {
      largest = larger(largest, thread.shared[share.leader + lane]);
    }
    const float scale = largest * (to_int8 ? ops::kInt8Scale : ops::kFp8Scale);
    for (int64_t column = share.first; column < tiling.width; column += share.step) {
      Floats<N> values = load<T, N>(input, share.start + column);
      POLYTRACE_UNROLL
      for (int i = 0; i < N; ++i) {
        if (phase == 0) largest = larger(largest, fabsf(values.at[i]));
        if (phase == 1) values.at[i] /= scale;
        // A row that is not finite keeps that in its scale.
        if (phase == 1 && to_int8) values.at[i] = fminf(rintf(values.at[i]), 127);
      }
      if (phase == 1 && to_int8) store<int8_t>(output, share.start + column, values);
      if (phase == 1 && !to_int8) store<typename Types::Fp8>(output, share.start + column, values);
    }
    if (phase == 0) thread.shared[thread.index] = largest;
    if (phase == 1 && thread.index == share.leader) scales[share.row] = scale;
  }
};

}  // namespace polytrace::cuda
