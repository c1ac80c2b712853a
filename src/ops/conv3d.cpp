// A 3-D convolution of one group without dilation, with what a causal one does before and after it.
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/conv3d.h>
#include <torch/library.h>

#include "ops/references.h"

namespace polytrace::ops {

// `earlier` are frames that come before the input's. `padding` is before, after, top, bottom, left
// and right. `residual` has the result's sizes.
at::Tensor conv3d(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, at::IntArrayRef stride,
                  at::IntArrayRef padding, const std::optional<at::Tensor>& earlier,
                  const std::optional<at::Tensor>& residual) {
  const at::Tensor padded = at::constant_pad_nd(
      earlier ? at::cat({*earlier, input}, 2) : input,
      {padding.at(4), padding.at(5), padding.at(2), padding.at(3), padding.at(0), padding.at(1)});
  const at::Tensor product = at::conv3d(padded, weight, bias, stride);
  return residual ? product.add(*residual) : product;
}

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "conv3d(Tensor input, Tensor weight, Tensor? bias=None, int[] stride=[1, 1, 1], "
      "int[] padding=[0, 0, 0, 0, 0, 0], Tensor? earlier=None, Tensor? residual=None) -> Tensor",
      &conv3d);
}

}  // namespace polytrace::ops
