// Kernels in which each result depends on one element of each input.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

#include "backends/cpu/elements.h"

namespace polytrace::cpu {

// A stack of dense matrices. A kernel's output has their type.
struct Matrices {
  Source data;
  int64_t count;
  int64_t rows;
  int64_t columns;
};

// `affine` is [matrix, 2, column]: the scales, then the shifts.
void apply_affine(const Matrices& input, const float* affine, bool silu, Target output);

// Each row of the input has `2 * width` elements.
void geglu(Source input, int64_t rows, int64_t width, Target output);

// A matrix with any strides.
struct Strided {
  Source data;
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
  Target output;
  int64_t output_stride;
};

// On the calling thread.
void evaluate(const Sweep& sweep);

// A stack of matrices of rows, with any strides between them.
template <class Data>
struct Rows {
  Data data;
  std::array<int64_t, 3> strides;
};

// See `rotary` in src/ops.
struct Rotation {
  std::array<int64_t, 4> sizes;
  bool halves;
  Rows<Source> input;
  Rows<const float*> cosines;
  Rows<const float*> sines;
  Rows<Target> output;
};

void rotate(const Rotation& rotation);

void transpose(const Matrices& input, Target output);

}  // namespace polytrace::cpu
