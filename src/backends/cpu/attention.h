// Attention in memory that does not grow with the product of the lengths.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/elements.h"

namespace polytrace::cpu {

// [batch, heads, length, width], with dense rows.
struct HeadRows {
  Source data;
  int64_t sample_stride;
  int64_t head_stride;
  int64_t row_stride;
  int64_t length;
};

// Parts that follow each other along the length. Several heads of queries may share one of its own.
struct Sequence {
  std::span<const HeadRows> parts;
  int64_t heads;
  int64_t length;
  int64_t width;
};

struct Attention {
  int64_t batch;
  Sequence queries;
  Sequence keys;
  Sequence values;
  double scale;
  Target output;  // [batch, queries, heads, the values' width]
  HeadRows mask;  // [batch, heads, queries, keys], added to the scores if it has data
  bool causal;
  // Multiplies in bfloat16, and so rounds the weights to that. The keys' width is even.
  bool in_pairs;
};

// False if a score or a result is not finite, or a query has all its keys masked. The output then
// has no meaning.
[[nodiscard]] bool attend(const Attention& attention);

}  // namespace polytrace::cpu
