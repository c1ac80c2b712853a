// Kernels in which each result depends on one or two inputs. All operands are dense.
#pragma once

#include <cstdint>

namespace polytrace::cpu {

// A stack of matrices.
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

void transpose(const Matrices& input, float* output);

}  // namespace polytrace::cpu
