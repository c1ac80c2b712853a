// Brings vectors to one length, as the RMSNorm over channels of video autoencoders does.
#include <torch/library.h>

#include "ops/references.h"

namespace polytrace::ops {
namespace {

// `weight` has an element for each place along `dim`, in any shape.
at::Tensor normalize(const at::Tensor& input, int64_t dim, double least_length, double length,
                     const std::optional<at::Tensor>& weight, bool silu,
                     std::optional<at::ScalarType> dtype) {
  at::Tensor x = widened(input).movedim(dim, -1);
  x = x.div(x.norm(2, -1, /*keepdim=*/true).clamp_min(least_length)).mul(length);
  if (weight) x = x.mul(weight->flatten());
  if (silu) x = x.mul(x.sigmoid());
  return x.movedim(-1, dim).to(dtype.value_or(input.scalar_type()));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "normalize(Tensor input, int dim, float least_length=1e-12, float length=1.0, "
      "Tensor? weight=None, bool silu=False, ScalarType? dtype=None) -> Tensor",
      &normalize);
}

}  // namespace polytrace::ops
