// polytrace's own operators, also registered with the dispatcher as `polytrace::<name>`.
//
// They take float32 CPU tensors of any strides, and read weights afresh on every call, so nothing
// can go stale. Images come back channels-last and everything else contiguous, in the arena.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace polytrace::cpu::operators {

// Makes the operators known to the dispatcher. Later calls do nothing.
void register_operators();

// The scale and shift that group normalization applies to each channel: [batch, 2, channels].
at::Tensor group_norm_affine(const at::Tensor& input, int64_t groups,
                             const std::optional<at::Tensor>& weight,
                             const std::optional<at::Tensor>& bias, double eps);

// `input * scale + shift` for an `affine` as above, then SiLU if asked. Rank 3 or more; the
// result has its channels innermost.
at::Tensor apply_affine(const at::Tensor& input, const at::Tensor& affine, bool silu);

// In order: `apply_affine` if `affine` is given; nearest upsampling to `upsampled` (height, width)
// unless it is empty, pixel i reading pixel i / 2; zero padding (top, bottom, left, right); the
// convolution, with one group and no dilation; plus `bias`, `sample_bias` ([batch or 1, channels,
// 1, 1]) and `residual` (the result's sizes).
at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  at::IntArrayRef padding, const std::optional<at::Tensor>& affine, bool silu,
                  at::IntArrayRef upsampled, const std::optional<at::Tensor>& sample_bias,
                  const std::optional<at::Tensor>& residual);

// `at::linear` with a matrix of weights, plus `residual` (the result's sizes).
at::Tensor linear(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, const std::optional<at::Tensor>& residual);

// `at::scaled_dot_product_attention` without a mask, over [batch, heads, length, width]. In the
// result's memory the heads of one query lie side by side.
at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     std::optional<double> scale);

// The first half of the last dimension times the exact GELU of the second half.
at::Tensor geglu(const at::Tensor& input);

// `at::layer_norm` over the last dimension.
at::Tensor layer_norm(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                      const std::optional<at::Tensor>& bias, double eps);

}  // namespace polytrace::cpu::operators
