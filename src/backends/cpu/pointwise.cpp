#include "backends/cpu/pointwise.h"

#include "backends/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/pointwise.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {
namespace {

// The normal distribution's tail is Abramowitz and Stegun's formula 7.1.26, good to 1e-7.
HWY_INLINE Vector gelu(Vector x) {
  constexpr float kTerms[] = {1.061405429F, -1.453152027F, 1.421413741F, -0.284496736F,
                              0.254829592F};
  const Vector t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.3275911F * 0.70710678F), splat(1));
  Vector sum = splat(kTerms[0] / 2);
#pragma GCC unroll 4
  for (int i = 1; i < 5; ++i) sum = hn::MulAdd(sum, t, splat(kTerms[i] / 2));
  const Vector tail = sum * t * power_of_two(x * x * splat(-kLog2E / 2));
  return x * hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
}

}  // namespace

void run_affine(const Matrices& input, const float* affine, bool with_silu, float* output) {
  const int64_t width = input.columns;
  for_each_row(input.count * input.rows, static_cast<double>(width), [&](int64_t row) HWY_ATTR {
    const float* from = input.data + row * width;
    const float* scale = affine + row / input.rows * 2 * width;
    float* to = output + row * width;
    for_each_vector(width, [=](int64_t i, int64_t lanes) POLYTRACE_INLINE {
      const Vector x =
          hn::MulAdd(load(from + i, lanes), load(scale + i, lanes), load(scale + width + i, lanes));
      store(with_silu ? silu(x) : x, to + i, lanes);
    });
  });
}

void run_geglu(const float* input, int64_t rows, int64_t width, float* output) {
  for_each_row(rows, 2 * static_cast<double>(width), [&](int64_t row) HWY_ATTR {
    const float* values = input + row * 2 * width;
    const float* gates = values + width;
    float* out = output + row * width;
    for_each_vector(width, [=](int64_t i, int64_t lanes) POLYTRACE_INLINE {
      store(load(values + i, lanes) * gelu(load(gates + i, lanes)), out + i, lanes);
    });
  });
}

void run_transpose(const Matrices& input, float* output) {
  constexpr int64_t kStripColumns = 64;
  const int64_t rows = input.rows;
  const int64_t columns = input.columns;
  const int64_t strips = divide_up(columns, kStripColumns);
  const auto cycles = static_cast<double>(rows * std::min(columns, kStripColumns));
  for_each_row(input.count * strips, cycles, [&](int64_t index) HWY_ATTR {
    const int64_t matrix = index / strips * rows * columns;
    const Range strip = Range{0, columns}.piece(index % strips * kStripColumns, kStripColumns);
    const float* from = input.data + matrix + strip.first;
    float* to = output + matrix + strip.first * rows;
    int64_t row = 0;
    for (; row + kLanes <= rows; row += kLanes) {
      float* next = to + row;
      for_each_column(from + row * columns, columns, kLanes, strip.count,
                      [&](Vector column) POLYTRACE_INLINE {
                        store(column, next);
                        next += rows;
                      });
    }
    for (; row < rows; ++row) {
      for (int64_t i = 0; i < strip.count; ++i) to[i * rows + row] = from[row * columns + i];
    }
  });
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace polytrace::cpu {

HWY_EXPORT(run_affine);
HWY_EXPORT(run_geglu);
HWY_EXPORT(run_transpose);

void apply_affine(const Matrices& input, const float* affine, bool silu, float* output) {
  HWY_DYNAMIC_DISPATCH(run_affine)(input, affine, silu, output);
}

void geglu(const float* input, int64_t rows, int64_t width, float* output) {
  HWY_DYNAMIC_DISPATCH(run_geglu)(input, rows, width, output);
}

void transpose(const Matrices& input, float* output) {
  HWY_DYNAMIC_DISPATCH(run_transpose)(input, output);
}

}  // namespace polytrace::cpu
#endif
