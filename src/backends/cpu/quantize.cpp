// Rounds the operands of an int8 product. src/ops/int8_product.h says how.
#include <cmath>

#include "backends/cpu/linear.h"
#include "backends/cpu/scratch.h"
#include "backends/cpu/threads.h"
#include "ops/row_scales.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/quantize.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/weights-inl.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {
namespace {

// One step of the rotation, on four vectors that lie `step` apart.
HWY_INLINE void reflect(Vector* x, int64_t step) {
  const Vector half = ((x[0] + x[step]) + (x[2 * step] + x[3 * step])) * splat(0.5F);
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) x[i * step] = half - x[i * step];
}

// The first two steps, on sixteen runs.
template <class T>
HWY_INLINE void rotate_coarsely(const T* from, int64_t run, float* to, const auto& prefetch) {
  for_each_vector(run, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
    Vector x[16];
#pragma GCC unroll 16
    for (int part = 0; part < 16; ++part) x[part] = load(from + part * run + i, lanes);
#pragma GCC unroll 4
    for (int part = 0; part < 4; ++part) reflect(x + part, 4);
#pragma GCC unroll 4
    for (int part = 0; part < 16; part += 4) {
      reflect(x + part, 1);
      prefetch();
    }
#pragma GCC unroll 16
    for (int part = 0; part < 16; ++part) store(x[part], to + part * run + i, lanes);
  });
}

// The last step. Returns the largest magnitude.
HWY_INLINE float rotate_finely(float* row, int64_t depth, const auto& prefetch) {
  const int64_t run = depth / ops::kRotatedColumns;
  // As integers, magnitudes are in order up to infinity and NaN.
  const auto magnitude = [](Vector x)
                             POLYTRACE_INLINE { return hn::BitCast(Signed(), hn::Abs(x)); };
  auto largest = magnitude(splat(ops::kLeastMagnitude));
  for (float* runs = row; runs < row + depth; runs += 4 * run) {
    for_each_vector(run, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
      Vector x[4];
#pragma GCC unroll 4
      for (int part = 0; part < 4; ++part) x[part] = load(runs + part * run + i, lanes);
      reflect(x, 1);
#pragma GCC unroll 4
      for (int part = 0; part < 4; ++part) store(x[part], runs + part * run + i, lanes);
      largest = hn::Max(largest, hn::Max(hn::Max(magnitude(x[0]), magnitude(x[1])),
                                         hn::Max(magnitude(x[2]), magnitude(x[3]))));
      prefetch();
    });
  }
  return hn::GetLane(hn::BitCast(Floats(), hn::MaxOfLanes(Signed(), largest)));
}

float quantize_row(const Weights& matrix, Range elements, float* row, int8_t* codes, int offset) {
  static_assert(ops::kRotatedColumns == 64, "three steps of four");
  const int64_t depth = elements.count;
  // Each of the three passes fetches a third of the next row, a little for every four vectors.
  const std::byte* next = locate(matrix, elements.end()).bytes;
  const int64_t bytes = divide_up(4 * kLanes * size_of(matrix.codes.type), 3);
  const auto prefetch = [&]() POLYTRACE_INLINE {
    __builtin_prefetch(next, 0, 2);
    if (bytes > kLineBytes) __builtin_prefetch(next + kLineBytes, 0, 2);
    next += bytes;
  };
  Source source = locate(matrix, elements.first);
  if (matrix.scales || size_of(source.type) == 1) {
    read_weights(matrix, elements, row);
    source = row;
  }
  with_type(source, [&](const auto* from)
                        POLYTRACE_INLINE { rotate_coarsely(from, depth / 16, row, prefetch); });
  const float scale = rotate_finely(row, depth, prefetch) * ops::kInt8Scale;
  const Vector factor = splat(1 / scale);
  // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the lowest bits.
  const Vector rounder = splat(0x1.8p23F + static_cast<float>(offset));
  const auto code = [&](int64_t i) POLYTRACE_INLINE {
    return hn::BitCast(Unsigned(), hn::MulAdd(load(row + i), factor, rounder)) &
           hn::Set(Unsigned(), 0xff);
  };
  for (int64_t i = 0; i < depth; i += 4 * kLanes) {
    prefetch();
    const auto words = code(i) | hn::ShiftLeft<8>(code(i + kLanes)) |
                       hn::ShiftLeft<16>(code(i + 2 * kLanes)) |
                       hn::ShiftLeft<24>(code(i + 3 * kLanes));
    hn::StoreU(words, Unsigned(), reinterpret_cast<uint32_t*>(codes + i));
  }
  return scale;
}

}  // namespace

void run_quantize(const Weights& matrix, Range rows, int64_t depth, int8_t* codes, float* scales,
                  int offset) {
  const int64_t workers = workers_for(static_cast<double>(rows.count * depth));
  const int64_t tasks = workers > 1 ? 4 * workers : 1;
  const Scratch<float> scratch(workers * depth);
  for_each_task(tasks, workers, [&](int64_t task, int64_t worker) {
    const Range part = Range{0, rows.count}.part(task, tasks);
    for (int64_t i = part.first; i < part.end(); ++i) {
      scales[i] = quantize_row(matrix, {(rows.first + i) * depth, depth},
                               scratch.data() + worker * depth, codes + i * depth, offset);
    }
  });
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace polytrace::cpu {

HWY_EXPORT(run_quantize);

void quantize_rows(const Weights& matrix, Range rows, int64_t depth, int8_t* codes, float* scales,
                   int offset) {
  HWY_DYNAMIC_DISPATCH(run_quantize)(matrix, rows, depth, codes, scales, offset);
}

}  // namespace polytrace::cpu
#endif
