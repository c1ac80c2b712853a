// The CPU's kernels for the operators in src/ops, whose references say what they compute.
//
// They take tensors of any strides in float32, bfloat16 or float16, compute in float32 and round
// once. Images come back channels-last and everything else
// contiguous, in the arena.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

#include "backends/cpu/elements.h"

namespace polytrace::cpu::operators {

using OptionalTensor = std::optional<at::Tensor>;

at::Tensor group_norm_affine(const at::Tensor& input, int64_t groups, const OptionalTensor& weight,
                             const OptionalTensor& bias, double eps,
                             std::optional<at::ScalarType> dtype = {});
// The rest of a group normalization. Rank 3 or more; the result has its channels innermost.
at::Tensor apply_affine(const at::Tensor& input, const at::Tensor& affine, bool silu);

at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                  at::IntArrayRef stride, at::IntArrayRef padding, const OptionalTensor& affine,
                  bool silu, at::IntArrayRef upsampled, const OptionalTensor& sample_bias,
                  const OptionalTensor& residual);
at::Tensor conv3d(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                  at::IntArrayRef stride, at::IntArrayRef padding, const OptionalTensor& earlier,
                  const OptionalTensor& residual);
at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                  const OptionalTensor& residual, const OptionalTensor& scales = {},
                  const std::optional<std::vector<at::Tensor>>& operands = {},
                  std::string_view epilogue = {}, at::ArrayRef<double> constants = {},
                  bool int8 = false);
// A 1x1 convolution of dense channels-last images, as a linear layer.
void mix_channels(Source pixels, const at::Tensor& weight, const OptionalTensor& bias,
                  Source residual, const at::Tensor& output);

// In the result's memory the heads of one query lie side by side.
at::Tensor attention(at::TensorList queries, at::TensorList keys, at::TensorList values,
                     std::optional<double> scale, bool unfused, const OptionalTensor& mask = {},
                     bool causal = false);
at::Tensor geglu(const at::Tensor& input);
// The result is laid out like the first input that has its sizes.
at::Tensor pointwise(at::TensorList inputs, std::string_view formula,
                     at::ArrayRef<double> constants, std::optional<at::ScalarType> dtype);
at::Tensor rotary(at::TensorList parts, const at::Tensor& cosines, const at::Tensor& sines,
                  bool halves, int64_t dim, std::optional<at::ScalarType> dtype);

at::Tensor layer_norm(const at::Tensor& input, const OptionalTensor& weight,
                      const OptionalTensor& bias, double eps);
at::Tensor rms_norm(const at::Tensor& input, const OptionalTensor& weight, double eps,
                    std::optional<at::ScalarType> dtype);
at::Tensor normalize(const at::Tensor& input, int64_t dim, double least_length, double length,
                     const OptionalTensor& weight, bool silu, std::optional<at::ScalarType> dtype);
std::tuple<at::Tensor, at::Tensor> add_layer_norm(const at::Tensor& input,
                                                  const at::Tensor& residual,
                                                  const OptionalTensor& weight,
                                                  const OptionalTensor& bias, double eps);

}  // namespace polytrace::cpu::operators
