// Which conversions from a file's type to a model's keep the values, up to rounding.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string>

namespace polytrace::checkpoint {

// Integers are never taken for floats: they may be quantized weights, which need their scales.
bool is_convertible(c10::ScalarType from, c10::ScalarType to);

// One of the values that `type` cannot hold, written out. The types must be convertible.
std::optional<std::string> value_lost(const at::Tensor& values, c10::ScalarType type);

}  // namespace polytrace::checkpoint
