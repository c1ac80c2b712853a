// A linear layer whose operands are rounded to int8, with a scale for each row of either.
//
// A few channels of a transformer are far larger than the rest, and would leave those few steps. So
// the rows of both operands are first rotated alike, which spreads them and keeps the product.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <utility>

namespace polytrace::ops {

// What cuBLASLt demands. Fewer rows wait for memory, and would gain nothing anyway.
inline constexpr int64_t kLeastInt8Rows = 17;
inline constexpr int64_t kInt8FilterMultiple = 8;

// Three times, each element becomes half the sum of four minus itself. That is a Hadamard matrix
// with equal row sums, so it does not gather a row's mean into one element as Sylvester's does.
at::Tensor rotate_rows(const at::Tensor& matrix);

// In float32, and without a bias.
at::Tensor int8_product(const at::Tensor& input, const at::Tensor& weight);

}  // namespace polytrace::ops
