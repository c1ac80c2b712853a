#pragma once

#include <cstdint>

#include "backends/cpu/elements.h"

namespace polytrace::cpu {

// Either pointer may be null.
struct NormParameters {
  const float* weight;
  const float* bias;
  double eps;
};

struct GroupNorm {
  int64_t batch;
  int64_t channels;
  int64_t pixels;
  int64_t groups;
  bool channels_last;  // or contiguous
  Source input;
  NormParameters parameters;
};

// Writes [batch, 2, channels]: the scales, then the shifts.
void group_norm_affine(const GroupNorm& norm, float* affine);

// What a row is divided by. `eps` is the least length, and is added to the others' squares.
enum class Spread : uint8_t { Deviation, RootMeanSquare, Length };

// With a residual, it normalizes the sum and writes that too.
struct LayerNorm {
  int64_t rows;
  int64_t width;
  Source input;
  Source residual;
  NormParameters parameters;
  Target sum;
  Target output;
  Spread spread = Spread::Deviation;
  float factor = 1;  // takes the place of a bias, for a length
  bool silu = false;
};

void layer_norm(const LayerNorm& norm);

}  // namespace polytrace::cpu
