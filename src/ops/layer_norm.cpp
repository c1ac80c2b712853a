// Layer normalization over the last dimension: alone, or of a sum that is also kept.
#include <ATen/ops/layer_norm.h>
#include <torch/library.h>

namespace polytrace::ops {
namespace {

at::Tensor layer_norm(const at::Tensor& input, const std::optional<at::Tensor>& weight,
                      const std::optional<at::Tensor>& shift, double eps) {
  return at::layer_norm(input, input.size(-1), weight, shift, eps);
}

std::tuple<at::Tensor, at::Tensor> add_layer_norm(const at::Tensor& input,
                                                  const at::Tensor& residual,
                                                  const std::optional<at::Tensor>& weight,
                                                  const std::optional<at::Tensor>& shift,
                                                  double eps) {
  const at::Tensor sum = input.add(residual);
  return {sum, layer_norm(sum, weight, shift, eps)};
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "layer_norm(Tensor input, Tensor? weight=None, Tensor? shift=None, float eps=1e-05) -> "
      "Tensor",
      &layer_norm);
  library.def(
      "add_layer_norm(Tensor input, Tensor residual, Tensor? weight=None, Tensor? shift=None, "
      "float eps=1e-05) -> (Tensor, Tensor)",
      &add_layer_norm);
}

}  // namespace polytrace::ops
