// A convolution of one group without dilation, with what comes before and after it.
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/silu.h>
#include <torch/library.h>

namespace polytrace::ops {
namespace {

// `affine` is group_norm_affine's, and `silu` counts only with it. `upsampled` is a height and a
// width, unless it is empty. `padding` is top, bottom, left and right. `sample_bias` is [batch or
// 1, channels, 1, 1], and `residual` has the result's sizes.
at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  at::IntArrayRef padding, const std::optional<at::Tensor>& affine, bool silu,
                  at::IntArrayRef upsampled, const std::optional<at::Tensor>& sample_bias,
                  const std::optional<at::Tensor>& residual) {
  at::Tensor x = input;
  if (affine) {
    const at::Tensor map = affine->unsqueeze(-1).unsqueeze(-1);
    x = x.mul(map.select(1, 0)).add(map.select(1, 1));
    x = (silu ? at::silu(x) : x).to(input.dtype());
  }
  for (int64_t axis = 0; axis < std::ssize(upsampled); ++axis)
    x = x.repeat_interleave(2, 2 + axis).narrow(2 + axis, 0, upsampled[axis]);
  x = at::constant_pad_nd(x, {padding.at(2), padding.at(3), padding.at(0), padding.at(1)});
  x = at::conv2d(x, weight, bias, stride);
  if (sample_bias) x = x.add(*sample_bias);
  return residual ? x.add(*residual) : x;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "conv2d(Tensor input, Tensor weight, Tensor? bias=None, int[] stride=[1, 1], "
      "int[] padding=[0, 0, 0, 0], Tensor? affine=None, bool silu=False, int[] upsampled=[], "
      "Tensor? sample_bias=None, Tensor? residual=None) -> Tensor",
      &conv2d);
}

}  // namespace polytrace::ops
