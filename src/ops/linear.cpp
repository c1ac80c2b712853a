// A linear layer, plus a residual of the result's sizes.
#include <ATen/ops/linear.h>
#include <torch/library.h>

namespace polytrace::ops {
namespace {

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias,
                  const std::optional<at::Tensor>& residual) {
  const at::Tensor product = at::linear(input, weight, bias);
  return residual ? product.add(*residual) : product;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "linear(Tensor input, Tensor weight, Tensor? bias=None, Tensor? residual=None) -> Tensor",
      &linear);
}

}  // namespace polytrace::ops
