// Divides each row by the root of its mean square.
#include <torch/library.h>

#include "ops/references.h"

namespace polytrace::ops {
namespace {

at::Tensor rms_norm(const at::Tensor& input, const std::optional<at::Tensor>& weight, double eps,
                    std::optional<at::ScalarType> dtype) {
  at::Tensor x = widened(input);
  x = x.mul(x.square().mean(-1, /*keepdim=*/true).add(eps).rsqrt());
  return (weight ? x.mul(*weight) : x).to(dtype.value_or(input.scalar_type()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "rms_norm(Tensor input, Tensor? weight=None, float eps=1e-06, ScalarType? dtype=None) -> "
      "Tensor",
      &rms_norm);
}

}  // namespace polytrace::ops
