// The CPU's kernels for the operators in src/ops, whose references say what they compute.
//
// They take float32 tensors of any strides. Images come back channels-last and everything else
// contiguous, in the arena.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>

namespace polytrace::cpu::operators {

using OptionalTensor = std::optional<at::Tensor>;

at::Tensor group_norm_affine(const at::Tensor& input, int64_t groups, const OptionalTensor& weight,
                             const OptionalTensor& bias, double eps);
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
                  const OptionalTensor& residual);

// In the result's memory the heads of one query lie side by side.
at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     std::optional<double> scale, bool unfused);
at::Tensor geglu(const at::Tensor& input);
// The result is laid out like the first input that has its sizes.
at::Tensor pointwise(at::TensorList inputs, std::string_view formula,
                     at::ArrayRef<double> constants);

at::Tensor layer_norm(const at::Tensor& input, const OptionalTensor& weight,
                      const OptionalTensor& bias, double eps);
std::tuple<at::Tensor, at::Tensor> add_layer_norm(const at::Tensor& input,
                                                  const at::Tensor& residual,
                                                  const OptionalTensor& weight,
                                                  const OptionalTensor& bias, double eps);

}  // namespace polytrace::cpu::operators
