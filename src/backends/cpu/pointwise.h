// Kernels in which each result depends on one element of each input.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace polytrace::cpu {

// A stack of dense matrices.
struct Matrices {
  const float* data;
  int64_t count;
  int64_t rows;
  int64_t columns;
};

// `affine` is [matrix, 2, column]: the scales, then the shifts.
void apply_affine(const Matrices& input, const float* affine, bool silu, float* output);

// Each row of the input has `2 * width` floats.
void geglu(const float* input, int64_t rows, int64_t width, float* output);

// A matrix with any strides.
struct Strided {
  const float* data;
  int64_t row_stride;
  int64_t column_stride;
};

// See src/ops/formula.h. The output's rows are dense.
struct Sweep {
  std::string_view formula;
  std::span<const double> constants;
  std::span<const Strided> inputs;
  int64_t rows;
  int64_t columns;
  float* output;
  int64_t output_stride;
};

// On the calling thread.
void evaluate(const Sweep& sweep);

void transpose(const Matrices& input, float* output);

}  // namespace polytrace::cpu
