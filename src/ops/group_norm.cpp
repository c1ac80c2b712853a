// Group normalization: whole, or as the scale and shift that a convolution applies as it loads.
#include <ATen/ops/group_norm.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/stack.h>
#include <torch/library.h>

namespace polytrace::ops {
namespace {

// The biases are those of the convolution before it, as conv2d takes them.
at::Tensor group_norm(const at::Tensor& input, int64_t groups,
                      const std::optional<at::Tensor>& weight,
                      const std::optional<at::Tensor>& shift, double eps, bool silu,
                      const std::optional<at::Tensor>& bias,
                      const std::optional<at::Tensor>& sample_bias) {
  at::Tensor x = bias ? input.add(bias->view({-1, 1, 1})) : input;
  x = at::group_norm(sample_bias ? x.add(*sample_bias) : x, groups, weight, shift, eps);
  return silu ? at::silu(x) : x;
}

// [batch, 2, channels]: the scales, then the shifts.
at::Tensor group_norm_affine(const at::Tensor& input, int64_t groups,
                             const std::optional<at::Tensor>& weight,
                             const std::optional<at::Tensor>& shift, double eps,
                             std::optional<at::ScalarType> dtype) {
  const at::Tensor rows =
      input.to(dtype.value_or(input.scalar_type())).reshape({input.size(0), groups, -1});
  const auto by_channel = [&](const at::Tensor& by_group) {
    return by_group.repeat_interleave(input.size(1) / groups, 1);
  };
  at::Tensor scale = by_channel(rows.var({2}, /*unbiased=*/false).add(eps).rsqrt());
  if (weight) scale = scale.mul(*weight);
  const at::Tensor offset = by_channel(rows.mean(2)).mul(scale).neg();
  return at::stack({scale, shift ? offset.add(*shift) : offset}, 1);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "group_norm(Tensor input, int groups, Tensor? weight=None, Tensor? shift=None, "
      "float eps=1e-05, bool silu=False, Tensor? bias=None, Tensor? sample_bias=None) -> Tensor",
      &group_norm);
  library.def(
      "group_norm_affine(Tensor input, int groups, Tensor? weight=None, Tensor? shift=None, "
      "float eps=1e-05, ScalarType? dtype=None) -> Tensor",
      &group_norm_affine);
}

}  // namespace polytrace::ops
