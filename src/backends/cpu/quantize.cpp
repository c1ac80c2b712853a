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

// One step of the rotation, on four runs of `run` floats. It calls `see` with each result.
template <class T>
HWY_INLINE void reflect(const T* from, int64_t run, float* to, const auto& see) {
  for_each_vector(run, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
    Vector x[4];
#pragma GCC unroll 4
    for (int64_t part = 0; part < 4; ++part) x[part] = load(from + part * run + i, lanes);
    const Vector half = ((x[0] + x[1]) + (x[2] + x[3])) * splat(0.5F);
#pragma GCC unroll 4
    for (int64_t part = 0; part < 4; ++part) {
      see(half - x[part]);
      store(half - x[part], to + part * run + i, lanes);
    }
  });
}

float quantize_row(const Weights& matrix, Range elements, float* row, int8_t* codes) {
  static_assert(ops::kRotatedColumns == 4 * 4 * 4);
  const int64_t depth = elements.count;
  Source source = locate(matrix, elements.first);
  if (matrix.scales || size_of(source.type) == 1) {
    read_weights(matrix, elements, row);
    source = row;
  }
  const auto ignore = [](Vector /*result*/) POLYTRACE_INLINE {};
  with_type(source,
            [&](const auto* from) POLYTRACE_INLINE { reflect(from, depth / 4, row, ignore); });
  for (int64_t i = 0; i < depth; i += depth / 4) reflect(row + i, depth / 16, row + i, ignore);
  // As integers, magnitudes are in order up to infinity and NaN.
  auto largest = hn::BitCast(Signed(), splat(ops::kLeastMagnitude));
  for (int64_t i = 0; i < depth; i += depth / 16) {
    reflect(row + i, depth / 64, row + i, [&](Vector result) POLYTRACE_INLINE {
      largest = hn::Max(largest, hn::BitCast(Signed(), hn::Abs(result)));
    });
  }
  const float scale =
      hn::GetLane(hn::BitCast(Floats(), hn::MaxOfLanes(Signed(), largest))) * ops::kInt8Scale;
  const Vector factor = splat(1 / scale);
  const hn::Rebind<int8_t, Floats> bytes;
  const std::byte* next = locate(matrix, elements.end()).bytes;
  const int64_t element_bytes = size_of(matrix.codes.type);
  for (int64_t i = 0; i < depth; i += kLanes) {
    __builtin_prefetch(next + i * element_bytes, 0, 2);
    hn::StoreU(hn::DemoteTo(bytes, hn::NearestInt(load(row + i) * factor)), bytes, codes + i);
  }
  return scale;
}

}  // namespace

void run_quantize(const Weights& matrix, Range rows, int64_t depth, int8_t* codes, float* scales) {
  const int64_t workers = workers_for(static_cast<double>(rows.count * depth));
  const int64_t tasks = workers > 1 ? 4 * workers : 1;
  const Scratch<float> scratch(workers * depth);
  for_each_task(tasks, workers, [&](int64_t task, int64_t worker) {
    const Range part = Range{0, rows.count}.part(task, tasks);
    for (int64_t i = part.first; i < part.end(); ++i) {
      scales[i] = quantize_row(matrix, {(rows.first + i) * depth, depth},
                               scratch.data() + worker * depth, codes + i * depth);
    }
  });
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace polytrace::cpu {

HWY_EXPORT(run_quantize);

void quantize_rows(const Weights& matrix, Range rows, int64_t depth, int8_t* codes, float* scales) {
  HWY_DYNAMIC_DISPATCH(run_quantize)(matrix, rows, depth, codes, scales);
}

}  // namespace polytrace::cpu
#endif
