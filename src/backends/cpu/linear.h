// A matrix times the transposed weights, then a formula on each block of sums while it is cached.
#pragma once

#include "backends/cpu/integers.h"
#include "backends/cpu/pointwise.h"

namespace polytrace::cpu {

// What each 32 bits of a product's operands hold.
enum class Words : uint8_t { kFloats, kBFloat16Pairs, kInt16Pairs, kInt8Quads };

// [filters, depth] as dense blocks. With `scales`, each block is multiplied by its own, and rounded
// to their type.
struct Weights {
  Source codes;
  int64_t block;  // divides the depth
  int64_t block_stride;
  Source scales;
  int64_t scale_stride = 0;
};

// See src/ops/formula.h. The formula's first input is the sums, and `inputs[0]` is not read.
struct Epilogue {
  std::string_view formula;
  std::span<const double> constants;
  std::span<const Strided> inputs;
  std::span<const int64_t> sample_strides;  // of the inputs
  int64_t sample_rows;
  Target output;
  int64_t output_stride;
};

struct Linear {
  int64_t rows;
  int64_t depth;  // in whole words
  Range filters;  // of the output, of which `weights` has just these
  Words words;
  Source input;  // dense; int8 for words of integers, as the weights are, and for quads 128 more
  Weights weights;
  const float* bias;      // may be null
  const float* residual;  // laid out like the output; only for an output of floats with no formula
  Epilogue epilogue;
};

void multiply(const Linear& linear);

// The epilogue alone, for dense sums that were made elsewhere.
void finish(const Epilogue& epilogue, Source sums, int64_t rows, Range filters);

// Rotates each row as ops::rotate_rows does, and rounds it to int8 with a scale of its own.
// The columns come out in another order, which is the same for both operands of a product.
// `offset` is even, and is added to each code, which wraps around.
void quantize_rows(const Weights& matrix, Range rows, int64_t depth, int8_t* codes, float* scales,
                   int offset = 0);

}  // namespace polytrace::cpu
