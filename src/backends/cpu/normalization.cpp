#include "backends/cpu/normalization.h"

#include <cmath>

#include "backends/cpu/scratch.h"
#include "backends/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/normalization.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/elements-inl.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {
namespace {

struct Moments {
  double sum = 0;
  double squares = 0;
};

template <int kRows, class T>
HWY_INLINE void add_deviations(const T* rows, const T* origin, int64_t width, float* sums,
                               float* squares) {
  for_each_vector(width, [=](int64_t i, int64_t lanes) POLYTRACE_INLINE {
    const Vector center = load(origin + i, lanes);
    Vector sum = splat(0);
    Vector square = splat(0);
#pragma GCC unroll 8
    for (int64_t row = 0; row < kRows; ++row) {
      const Vector deviation = load(rows + row * width + i, lanes) - center;
      sum += deviation;
      square = hn::MulAdd(deviation, deviation, square);
    }
    store(load(sums + i) + sum, sums + i);
    store(load(squares + i) + square, squares + i);
  });
}

// Adds the moments of a matrix, whose columns form equal groups. Floats only ever sum the distances
// from a nearby row, so a large mean cancels in double precision. `scratch` holds two padded rows.
template <class T>
void add_moments(const T* matrix, int64_t rows, int64_t width, int64_t groups, float* scratch,
                 Moments* moments) {
  constexpr int64_t kRowsPerOrigin = 256;
  constexpr int kRowsAtOnce = 8;
  const int64_t padded = round_up(width, kLanes);
  const int64_t group_width = width / groups;
  float* const sums = scratch;
  float* const squares = scratch + padded;
  for (int64_t first = 0; first < rows; first += kRowsPerOrigin) {
    const int64_t count = std::min(kRowsPerOrigin, rows - first);
    const T* origin = matrix + first * width;
    std::fill_n(scratch, 2 * padded, 0.0F);
    int64_t row = 0;
    for (; row + kRowsAtOnce <= count; row += kRowsAtOnce) {
      add_deviations<kRowsAtOnce>(origin + row * width, origin, width, sums, squares);
    }
    for (; row < count; ++row)
      add_deviations<1>(origin + row * width, origin, width, sums, squares);

    for (int64_t group = 0; group < groups; ++group) {
      Moments total = moments[group];
      for (int64_t i = group * group_width; i < (group + 1) * group_width; ++i) {
        const double center = static_cast<float>(origin[i]);
        const double sum = center * static_cast<double>(count) + sums[i];
        total.sum += sum;
        total.squares += center * (sum + sums[i]) + squares[i];
      }
      moments[group] = total;
    }
  }
}

void write_affine(const GroupNorm& norm, int64_t group, const Moments& moments, float* affine) {
  const int64_t width = norm.channels / norm.groups;
  const auto count = static_cast<double>(width * norm.pixels);
  const double mean = moments.sum / count;
  const double variance = std::max(moments.squares / count - mean * mean, 0.0);
  const auto [weight, bias, eps] = norm.parameters;
  const double inverse_deviation = 1 / std::sqrt(variance + eps);
  for (int64_t c = group * width; c < (group + 1) * width; ++c) {
    affine[c] = static_cast<float>(inverse_deviation * (weight != nullptr ? weight[c] : 1));
    affine[norm.channels + c] =
        static_cast<float>((bias != nullptr ? bias[c] : 0) - mean * affine[c]);
  }
}

// Several rows at once, since each is one long chain of dependent operations. `spare` has room for
// twice as many, unless all types are float32.
template <int kRows>
void normalize_rows(const LayerNorm& norm, int64_t first_row, float* spare) {
  const int64_t width = norm.width;
  const int64_t first = first_row * width;
  const int64_t count = kRows * width;
  const NormParameters parameters = norm.parameters;
  const float* rows = floats_of(norm.input + first, count, spare);
  float* const out = norm.output.is_float() ? norm.output.as<float>() + first : spare;
  if (norm.residual) {
    const float* const other = floats_of(norm.residual + first, count, spare + count);
    with_type(norm.sum + first, [&](auto* sum) POLYTRACE_INLINE {
      for_each_vector(count, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
        store(load(rows + i, lanes) + load(other + i, lanes), sum + i, lanes);
      });
      rows = floats_of({sum, norm.sum.type}, count, spare);
    });
  }

  const Floats tag;
  const bool centers = norm.spread == Spread::Deviation;
  const Vector eps = splat(static_cast<float>(parameters.eps));
  const Vector share = splat(1 / static_cast<float>(width));
  Vector mean[kRows];
  Vector correction[kRows];  // the deviations' own mean, which rounding took from the first sum
  Vector scale[kRows];
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) mean[row] = correction[row] = scale[row] = splat(0);

  for_each_vector(centers ? width : 0, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) mean[row] += load(rows + row * width + i, lanes);
  });
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) mean[row] = hn::SumOfLanes(tag, mean[row]) * share;

  for_each_vector(width, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      Vector deviation = load(rows + row * width + i, lanes) - mean[row];
      if (lanes < kLanes) deviation = hn::IfThenElseZero(hn::FirstN(tag, lanes), deviation);
      correction[row] += deviation;
      scale[row] = hn::MulAdd(deviation, deviation, scale[row]);
    }
  });
#pragma GCC unroll 4
  for (int row = 0; row < kRows; ++row) {
    correction[row] = centers ? hn::SumOfLanes(tag, correction[row]) * share : splat(0);
    const Vector squares = hn::SumOfLanes(tag, scale[row]);
    if (norm.spread == Spread::Length) {
      const Vector length = hn::Sqrt(squares);
      scale[row] = hn::IfThenElse(length < eps, eps, length);  // keeps a NaN
    } else {
      const Vector variance = squares * share - correction[row] * correction[row];
      scale[row] = splat(1) / hn::Sqrt(hn::Abs(variance) + eps);
    }
  }

  const float* const weights = parameters.weight;
  const float* const biases = parameters.bias;
  const Vector factor = splat(norm.factor);
  const bool divides = norm.spread == Spread::Length;  // so that a lone element gives exactly 1
  const bool with_silu = norm.silu;
  for_each_vector(width, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
    const Vector weight = weights != nullptr ? load(weights + i, lanes) : splat(1);
    const Vector bias = biases != nullptr ? load(biases + i, lanes) : splat(0);
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
      const Vector deviation = load(rows + row * width + i, lanes) - mean[row] - correction[row];
      const Vector result = divides ? deviation / scale[row] * factor * weight
                                    : hn::MulAdd(deviation * scale[row], weight, bias);
      store(with_silu ? silu(result) : result, out + row * width + i, lanes);
    }
  });
  if (out == spare) narrow(out, count, norm.output + first);
}

}  // namespace

void run_group_norm(const GroupNorm& norm, float* affine) {
  // A matrix is a sample if the channels are last, and otherwise a group, folded to a fixed width.
  constexpr int64_t kFoldedWidth = 64;
  const int64_t matrices = norm.channels_last ? norm.batch : norm.batch * norm.groups;
  const int64_t groups = norm.channels_last ? norm.groups : 1;
  const int64_t width = norm.channels_last ? norm.channels : kFoldedWidth;
  const int64_t floats = norm.batch * norm.channels * norm.pixels / matrices;
  const Range rows{0, floats / width};
  // The slabs do not depend on the number of threads, and so neither does the result.
  const int64_t slabs = std::clamp<int64_t>(rows.count / 256, 1, divide_up(64, matrices));

  const int64_t workers = workers_for(0.3 * static_cast<double>(matrices * floats));
  const int64_t scratch_floats = 2 * round_up(width, kLineFloats);
  const Scratch<float> scratch(workers * scratch_floats);
  const Scratch<Moments> moments(matrices * slabs * groups);
  for_each_task(matrices * slabs, workers, [&](int64_t task, int64_t worker) {
    const Range slab = rows.part(task % slabs, slabs);
    float* own = scratch.data() + worker * scratch_floats;
    Moments* result = moments.data() + task * groups;
    std::uninitialized_fill_n(result, groups, Moments{});
    with_type(norm.input + task / slabs * floats, [&](const auto* matrix) HWY_ATTR {
      add_moments(matrix + slab.first * width, slab.count, width, groups, own, result);
      if (slab.end() == rows.count && floats % width != 0) {
        add_moments(matrix + rows.count * width, 1, floats % width, 1, own, result);
      }
    });
  });

  for (int64_t index = 0; index < matrices * groups; ++index) {
    const Moments* first = moments.data() + index / groups * slabs * groups + index % groups;
    Moments total;
    for (int64_t slab = 0; slab < slabs; ++slab) {
      total.sum += first[slab * groups].sum;
      total.squares += first[slab * groups].squares;
    }
    write_affine(norm, index % norm.groups, total,
                 affine + index / norm.groups * 2 * norm.channels);
  }
}

void run_layer_norm(const LayerNorm& norm) {
  constexpr int64_t kRowsAtOnce = 4;
  const double cycles = kRowsAtOnce * (0.5 * static_cast<double>(norm.width) + 20);
  const int64_t workers = workers_for(cycles * static_cast<double>(norm.rows) / kRowsAtOnce);
  const int64_t tasks = workers > 1 ? 4 * workers : 1;
  const int64_t floats = round_up(2 * kRowsAtOnce * norm.width, kLineFloats);
  const Scratch<float> spares(workers * floats);
  for_each_task(tasks, workers, [&](int64_t task, int64_t worker) {
    const Range rows = Range{0, norm.rows}.part(task, tasks, kRowsAtOnce);
    float* const spare = spares.data() + worker * floats;
    int64_t row = rows.first;
    for (; row + kRowsAtOnce <= rows.end(); row += kRowsAtOnce)
      normalize_rows<kRowsAtOnce>(norm, row, spare);
    for (; row < rows.end(); ++row) normalize_rows<1>(norm, row, spare);
  });
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace polytrace::cpu {

HWY_EXPORT(run_group_norm);
HWY_EXPORT(run_layer_norm);

void group_norm_affine(const GroupNorm& norm, float* affine) {
  HWY_DYNAMIC_DISPATCH(run_group_norm)(norm, affine);
}

void layer_norm(const LayerNorm& norm) { HWY_DYNAMIC_DISPATCH(run_layer_norm)(norm); }

}  // namespace polytrace::cpu
#endif
