// A linear layer whose operands are rounded to float8_e4m3fn, with a scale for each row of either.
// The CPU rounds as a GPU does, and multiplies in float32.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <utility>

namespace polytrace::ops {

// cuBLASLt takes only weights whose sides are multiples of this.
inline constexpr int64_t kFp8Multiple = 16;

// Whether the device can make a result of this type. Warns once if not.
bool has_fp8_products(c10::Device device, c10::ScalarType dtype);

// Gives a matrix in float8_e4m3fn, and the [rows, 1] float32 scales that it is to be multiplied by.
using Quantize = std::pair<at::Tensor, at::Tensor> (*)(const at::Tensor& matrix);

at::Tensor fp8_product(Quantize quantize, const at::Tensor& input, const at::Tensor& weight,
                       const std::optional<at::Tensor>& bias, at::ScalarType dtype);

}  // namespace polytrace::ops
