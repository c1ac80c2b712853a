#include "backends/cpu/pointwise.h"

#include "backends/cpu/scratch.h"
#include "backends/cpu/threads.h"
#include "ops/formula.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/pointwise.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/elements-inl.h"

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
  Source from = input.data + (rows.first * input.row_stride + columns.first * input.column_stride);
  if (input.column_stride == 1 && (rows.count == 1 || input.row_stride == columns.count))
    return floats_of(from, rows.count * columns.count, spare);
  float* to = spare;
  for (int64_t row = 0; row < rows.count; ++row, to += columns.count) {
    if (input.column_stride == 1) {
      widen(from, columns.count, to);
    } else {
      with_type(from, [&](const auto* values) POLYTRACE_INLINE {
        if (input.column_stride == 0) {
          const Vector value = splat(static_cast<float>(*values));
          for (int64_t i = 0; i < columns.count; i += kLanes) store(value, to + i);
        } else {
          for (int64_t i = 0; i < columns.count; ++i) to[i] = values[i * input.column_stride];
        }
      });
    }
    from = from + input.row_stride;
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
    case ops::formula::kSigmoid:
      return map([](Vector x, Vector /*same*/) POLYTRACE_INLINE {
        return hn::IfThenElse(hn::IsNaN(x), x,
                              splat(1) / (splat(1) + power_of_two(x * splat(-kLog2E))));
      });
    case ops::formula::kRelu:
      return map([](Vector x, Vector /*same*/)
                     POLYTRACE_INLINE { return hn::IfThenZeroElse(x < splat(0), x); });
    case ops::formula::kToBFloat16:
      return map([](Vector x, Vector /*same*/)
                     POLYTRACE_INLINE { return round_to<c10::BFloat16>(x); });
    case ops::formula::kToFloat16:
      return map([](Vector x, Vector /*same*/) POLYTRACE_INLINE { return round_to<c10::Half>(x); });
    default:  // a product or a square
      return map([](Vector x, Vector y) POLYTRACE_INLINE { return x * y; });
  }
}

void evaluate_block(const Sweep& sweep, Range rows, Range columns) {
  HWY_ALIGN float spare[ops::formula::kMostDepth][kBlockFloats + kLanes];
  const float* stack[ops::formula::kMostDepth] = {};
  const int64_t count = rows.count * columns.count;
  const double* constant = sweep.constants.data();
  const Target output = sweep.output + (rows.first * sweep.output_stride + columns.first);
  const bool is_dense = rows.count == 1 || sweep.output_stride == columns.count;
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
      float* const to = &step == &sweep.formula.back() && is_dense && output.is_float()
                            ? output.as<float>()
                            : spare[depth];
      apply_step(step, stack[depth], last, count, to);
      stack[depth] = to;
    }
    ++depth;
  }
  if (stack[0] == output.as<float>()) return;
  if (is_dense) return narrow(stack[0], count, output);
  for (int64_t row = 0; row < rows.count; ++row)
    narrow(stack[0] + row * columns.count, columns.count, output + row * sweep.output_stride);
}

}  // namespace

void run_sweep(const Sweep& sweep) {
  const int64_t height = std::max<int64_t>(kBlockFloats / sweep.columns, 1);
  for (int64_t row = 0; row < sweep.rows; row += height) {
    for (int64_t column = 0; column < sweep.columns; column += kBlockFloats) {
      evaluate_block(sweep, Range{0, sweep.rows}.piece(row, height),
                     Range{0, sweep.columns}.piece(column, kBlockFloats));
    }
  }
}

void run_affine(const Matrices& input, const float* affine, bool with_silu, Target output) {
  const int64_t width = input.columns;
  for_each_row(input.count * input.rows, static_cast<double>(width), [&](int64_t row) HWY_ATTR {
    const float* scale = affine + row / input.rows * 2 * width;
    with_type(output + row * width, [&]<class T>(T* to) POLYTRACE_INLINE {
      const T* from = input.data.as<T>() + row * width;
      for_each_vector(width, [=](int64_t i, int64_t lanes) POLYTRACE_INLINE {
        const Vector x = hn::MulAdd(load(from + i, lanes), load(scale + i, lanes),
                                    load(scale + width + i, lanes));
        store(with_silu ? silu(x) : x, to + i, lanes);
      });
    });
  });
}

void run_geglu(Source input, int64_t rows, int64_t width, Target output) {
  for_each_row(rows, 2 * static_cast<double>(width), [&](int64_t row) HWY_ATTR {
    with_type(output + row * width, [&]<class T>(T* out) POLYTRACE_INLINE {
      const T* values = input.as<T>() + row * 2 * width;
      const T* gates = values + width;
      for_each_vector(width, [=](int64_t i, int64_t lanes) POLYTRACE_INLINE {
        store(load(values + i, lanes) * gelu(load(gates + i, lanes)), out + i, lanes);
      });
    });
  });
}

void run_rotation(const Rotation& rotation) {
  const auto& sizes = rotation.sizes;
  const int64_t width = sizes[3];
  const int64_t reach = rotation.halves ? width / 2 : 1;
  // A row lies between margins, so that both neighbours of an element can be loaded.
  const int64_t floats = round_up(2 * (width + reach), kLineFloats);
  const int64_t matrices = sizes[0] * sizes[1];
  const int64_t workers = workers_for(static_cast<double>(matrices * sizes[2] * width));
  const int64_t tasks = workers > 1 ? 4 * workers : 1;
  const Scratch<float> scratch(workers * floats + width);
  float* const signs = scratch.data() + workers * floats;
  for (int64_t i = 0; i < width; ++i) signs[i] = i / reach % 2 == 0 ? -1 : 1;
  for_each_task(tasks, workers, [&](int64_t task, int64_t worker) HWY_ATTR {
    float* const x = scratch.data() + worker * floats + reach;
    float* const result = x + width + reach;
    const Range rows = Range{0, matrices * sizes[2]}.part(task, tasks);
    for (int64_t row = rows.first; row < rows.end(); ++row) {
      const int64_t matrix = row / sizes[2];
      const auto at = [&](const auto& operand) {
        return operand.data +
               (matrix / sizes[1] * operand.strides[0] + matrix % sizes[1] * operand.strides[1] +
                row % sizes[2] * operand.strides[2]);
      };
      const float* const cosines = at(rotation.cosines);
      const float* const sines = at(rotation.sines);
      widen(at(rotation.input), width, x);
      for_each_vector(width, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
        const Vector turned =
            hn::IfThenElse(load(signs + i, lanes) < splat(0), hn::Neg(load(x + i + reach, lanes)),
                           load(x + i - reach, lanes));
        store(hn::MulAdd(load(x + i, lanes), load(cosines + i, lanes),
                         turned * load(sines + i, lanes)),
              result + i, lanes);
      });
      narrow(result, width, at(rotation.output));
    }
  });
}

void run_transpose(const Matrices& input, Target output) {
  constexpr int64_t kStripColumns = 64;
  const int64_t rows = input.rows;
  const int64_t columns = input.columns;
  const int64_t strips = divide_up(columns, kStripColumns);
  const auto cycles = static_cast<double>(rows * std::min(columns, kStripColumns));
  for_each_row(input.count * strips, cycles, [&](int64_t index) HWY_ATTR {
    const int64_t matrix = index / strips * rows * columns;
    const Range strip = Range{0, columns}.piece(index % strips * kStripColumns, kStripColumns);
    with_type(output + (matrix + strip.first * rows), [&]<class T>(T* to) POLYTRACE_INLINE {
      const T* from = input.data.as<T>() + matrix + strip.first;
      int64_t row = 0;
      for (; row + kLanes <= rows; row += kLanes) {
        T* next = to + row;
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
  });
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace polytrace::cpu {

HWY_EXPORT(run_affine);
HWY_EXPORT(run_geglu);
HWY_EXPORT(run_rotation);
HWY_EXPORT(run_sweep);
HWY_EXPORT(run_transpose);

void apply_affine(const Matrices& input, const float* affine, bool silu, Target output) {
  HWY_DYNAMIC_DISPATCH(run_affine)(input, affine, silu, output);
}

void geglu(Source input, int64_t rows, int64_t width, Target output) {
  HWY_DYNAMIC_DISPATCH(run_geglu)(input, rows, width, output);
}

void evaluate(const Sweep& sweep) { HWY_DYNAMIC_DISPATCH(run_sweep)(sweep); }

void rotate(const Rotation& rotation) { HWY_DYNAMIC_DISPATCH(run_rotation)(rotation); }

void transpose(const Matrices& input, Target output) {
  HWY_DYNAMIC_DISPATCH(run_transpose)(input, output);
}

}  // namespace polytrace::cpu
#endif
