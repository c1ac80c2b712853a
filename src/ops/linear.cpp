// A linear layer with what comes before and after it.
#include <ATen/ops/linear.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include "ops/int8_product.h"
#include "ops/references.h"

namespace polytrace::ops {
namespace {

// The weight may be of a narrower type. With `scales`, its rows are blocks of the true rows, each
// with one scale. `residual` has the result's sizes. `epilogue` is a formula whose first input is
// all that, and whose others are `operands`.
at::Tensor linear(const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias, const std::optional<at::Tensor>& residual,
                  const std::optional<at::Tensor>& scales,
                  const std::optional<std::vector<at::Tensor>>& operands, std::string_view epilogue,
                  at::ArrayRef<double> constants, bool int8) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::Tensor matrix =
      (scales ? weight.to(scales->dtype()).mul(*scales).reshape({-1, input.size(-1)}) : weight)
          .to(input.dtype());
  at::Tensor x = int8 ? int8_product(input, matrix) : at::linear(input, matrix, bias);
  if (int8 && bias) x = x.add(*bias);
  if (residual) x = x.add(*residual);
  if (epilogue.empty()) return x.to(input.dtype());
  std::vector<at::Tensor> inputs{x};
  if (operands) inputs.insert(inputs.end(), operands->begin(), operands->end());
  return pointwise(inputs, epilogue, constants, input.scalar_type());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "linear(Tensor input, Tensor weight, Tensor? bias=None, Tensor? residual=None, "
      "Tensor? scales=None, Tensor[]? operands=None, str epilogue='', float[] constants=[], "
      "bool int8=False) -> Tensor",
      &linear);
}

}  // namespace polytrace::ops
