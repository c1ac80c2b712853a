#include "backends/cpu/pointwise.h"

#include "backends/cpu/threads.h"
#include "ops/formula.h"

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

// x * (1 + tanh(u)) / 2 is x * sigmoid(2u).
HWY_INLINE Vector tanh_gelu(Vector x) {
  constexpr float kSlope = -2 * 0.7978845608F * kLog2E;
  return x /
         (splat(1) + power_of_two(x * hn::MulAdd(x * x, splat(0.044715F * kSlope), splat(kSlope))));
}

// A formula is interpreted over blocks of this many floats, whose operands stay in the first cache.
constexpr int64_t kBlockFloats = 1024;

// The input's part of a block as dense floats: where it lies, or else in `spare`.
const float* read_block(const Strided& input, Range rows, Range columns, float* spare) {
  const float* from =
      input.data + rows.first * input.row_stride + columns.first * input.column_stride;
  if (input.column_stride == 1 && (rows.count == 1 || input.row_stride == columns.count))
    return from;
  float* to = spare;
  for (int64_t row = 0; row < rows.count; ++row, from += input.row_stride, to += columns.count) {
    if (input.column_stride == 0) {
      for (int64_t i = 0; i < columns.count; i += kLanes) store(splat(*from), to + i);
    } else if (input.column_stride == 1) {
      for_each_vector(columns.count, [=](int64_t i, int64_t lanes) POLYTRACE_INLINE {
        store(load(from + i, lanes), to + i);
      });
    } else {
      for (int64_t i = 0; i < columns.count; ++i) to[i] = from[i * input.column_stride];
    }
  }
  return spare;
}

void apply_step(char step, const float* a, const float* b, int64_t count, float* to) {
  const auto map = [=](const auto& function) POLYTRACE_INLINE {
    for_each_vector(count, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
      store(function(load(a + i, lanes), load(b + i, lanes)), to + i, lanes);
    });
  };
  switch (step) {
    case '+':
      return map([](Vector x, Vector y) POLYTRACE_INLINE { return x + y; });
    case '-':
      return map([](Vector x, Vector y) POLYTRACE_INLINE { return x - y; });
    case '/':
      return map([](Vector x, Vector y) POLYTRACE_INLINE { return x / y; });
    case ops::formula::kSilu:
      return map([](Vector x, Vector /*same*/) POLYTRACE_INLINE { return silu(x); });
    case ops::formula::kGelu:
      return map([](Vector x, Vector /*same*/) POLYTRACE_INLINE { return gelu(x); });
    case ops::formula::kTanhGelu:
      return map([](Vector x, Vector /*same*/) POLYTRACE_INLINE { return tanh_gelu(x); });
    default:  // a product or a square
      return map([](Vector x, Vector y) POLYTRACE_INLINE { return x * y; });
  }
}

void evaluate_block(const Sweep& sweep, Range rows, Range columns) {
  HWY_ALIGN float spare[ops::formula::kMostDepth][kBlockFloats + kLanes];
  const float* stack[ops::formula::kMostDepth] = {};
  const int64_t count = rows.count * columns.count;
  const double* constant = sweep.constants.data();
  int64_t depth = 0;
  for (const char& step : sweep.formula) {
    if (const auto input = ops::formula::input_of(step)) {
      stack[depth] = read_block(sweep.inputs[*input], rows, columns, spare[depth]);
    } else if (step == ops::formula::kConstant) {
      const auto value = static_cast<float>(*constant++);
      stack[depth] = read_block({&value, 0, 0}, {0, 1}, {0, count}, spare[depth]);
    } else {
      const float* const last = stack[--depth];
      if (ops::formula::kBinary.find(step) != std::string_view::npos) --depth;
      float* const to = &step == &sweep.formula.back()
                            ? sweep.output + rows.first * sweep.output_stride + columns.first
                            : spare[depth];
      apply_step(step, stack[depth], last, count, to);
      stack[depth] = to;
    }
    ++depth;
  }
}

}  // namespace

void run_sweep(const Sweep& sweep) {
  const bool joins_rows = sweep.output_stride == sweep.columns && sweep.columns < kBlockFloats;
  const int64_t height = joins_rows ? kBlockFloats / sweep.columns : 1;
  for (int64_t row = 0; row < sweep.rows; row += height) {
    for (int64_t column = 0; column < sweep.columns; column += kBlockFloats) {
      evaluate_block(sweep, Range{0, sweep.rows}.piece(row, height),
                     Range{0, sweep.columns}.piece(column, kBlockFloats));
    }
  }
}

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
HWY_EXPORT(run_sweep);
HWY_EXPORT(run_transpose);

void apply_affine(const Matrices& input, const float* affine, bool silu, float* output) {
  HWY_DYNAMIC_DISPATCH(run_affine)(input, affine, silu, output);
}

void geglu(const float* input, int64_t rows, int64_t width, float* output) {
  HWY_DYNAMIC_DISPATCH(run_geglu)(input, rows, width, output);
}

void evaluate(const Sweep& sweep) { HWY_DYNAMIC_DISPATCH(run_sweep)(sweep); }

void transpose(const Matrices& input, float* output) {
  HWY_DYNAMIC_DISPATCH(run_transpose)(input, output);
}

}  // namespace polytrace::cpu
#endif
