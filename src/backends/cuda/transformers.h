// The operators that transformers are made of, as src/ops defines them.
#pragma once

#include "backends/cuda/operands.h"

namespace polytrace::cuda {

at::Tensor pointwise(at::TensorList inputs, std::string_view formula,
                     at::ArrayRef<double> constants, std::optional<at::ScalarType> dtype);
at::Tensor rms_norm(const at::Tensor& input, const MaybeTensor& weight, double eps,
                    std::optional<at::ScalarType> dtype);
at::Tensor rotary(at::TensorList parts, const at::Tensor& cosines, const at::Tensor& sines,
                  bool halves, int64_t dim, std::optional<at::ScalarType> dtype);
at::Tensor fp8_linear(const at::Tensor& input, const at::Tensor& weight, const MaybeTensor& bias,
                      std::optional<at::ScalarType> dtype);
at::Tensor int8_linear(const at::Tensor& input, const at::Tensor& weight, const MaybeTensor& bias,
                       const MaybeTensor& residual, const MaybeTensor& scales,
                       const std::optional<std::vector<at::Tensor>>& operands,
                       std::string_view epilogue, at::ArrayRef<double> constants, bool int8);

}  // namespace polytrace::cuda
