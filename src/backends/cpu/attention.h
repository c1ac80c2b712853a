// Attention without a mask, in memory that does not grow with the product of the lengths.
#pragma once

#include <cstdint>

namespace polytrace::cpu {

// [batch, heads, length, width], with dense rows.
struct HeadRows {
  const float* data;
  int64_t sample_stride;
  int64_t head_stride;
  int64_t row_stride;
  int64_t length;
  int64_t width;
};

struct Attention {
  int64_t batch;
  int64_t heads;
  HeadRows queries;
  HeadRows keys;
  HeadRows values;
  double scale;
  float* output;  // [batch, queries, heads, the values' width]
};

// False if a score or a result is not finite, and the output then has no meaning.
[[nodiscard]] bool attend(const Attention& attention);

}  // namespace polytrace::cpu
