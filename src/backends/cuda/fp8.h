// `polytrace::fp8_linear`: a linear layer whose operands are rounded to float8_e4m3fn, with a scale
// for each row of either. The CPU rounds as a GPU does, and multiplies in float32.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>

namespace polytrace::cuda {

// cuBLASLt takes only weights whose sides are multiples of this.
inline constexpr int64_t kFp8Multiple = 16;

// Whether the device can make a result of this type. Warns once if not.
bool has_fp8_products(c10::Device device, c10::ScalarType dtype);

}  // namespace polytrace::cuda
