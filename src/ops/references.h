// What kernels take from the operators' files: references to fall back on, and shared layouts.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <optional>
#include <string_view>

namespace polytrace::ops {

at::Tensor attention(at::TensorList queries, at::TensorList keys, at::TensorList values,
                     std::optional<double> scale, bool unfused,
                     const std::optional<at::Tensor>& mask, bool causal);
at::Tensor conv3d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  at::IntArrayRef padding, const std::optional<at::Tensor>& earlier,
                  const std::optional<at::Tensor>& residual);
at::Tensor pointwise(at::TensorList inputs, std::string_view steps, at::ArrayRef<double> constants,
                     std::optional<at::ScalarType> dtype);

struct Layout {
  at::DimVector sizes;
  at::DimVector strides;
};

// Checks the formula. Its result is laid out like the first input that has its sizes.
Layout formula_layout(at::TensorList inputs, std::string_view steps,
                      at::ArrayRef<double> constants);
// Checks the parts. The result has dense rows, in the order of the first part's.
Layout rotary_layout(at::TensorList parts, int64_t dim);

// All have the same four sizes. The tables are float32, and they and the output have dense rows.
struct RotatedPart {
  at::Tensor input;
  at::Tensor cosines;
  at::Tensor sines;
  at::Tensor output;
};

void for_each_rotated_part(at::TensorList parts, const at::Tensor& cosines, const at::Tensor& sines,
                           int64_t dim, const at::Tensor& output,
                           c10::function_ref<void(const RotatedPart&)> rotate);

// References compute in float32 at least, as kernels do.
inline at::Tensor widened(const at::Tensor& tensor) {
  return tensor.element_size() < 4 ? tensor.to(at::kFloat) : tensor;
}

}  // namespace polytrace::ops
