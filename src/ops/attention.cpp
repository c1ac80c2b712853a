// Attention without a mask over [batch, heads, length, width], and what PyTorch's own needs.
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/library.h>

namespace polytrace::ops {
namespace {

// PyTorch's fused and unfused kernels differ where a score is not finite.
at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     std::optional<double> scale, bool unfused) {
  if (unfused) {
    return std::get<0>(
        at::_scaled_dot_product_attention_math(query, key, value, {}, 0, false, {}, scale));
  }
  return at::scaled_dot_product_attention(query, key, value, {}, 0, false, scale);
}

at::Tensor dense_rows(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "attention(Tensor query, Tensor key, Tensor value, float? scale=None, "
      "bool unfused=False) -> Tensor",
      &attention);
  library.def("dense_rows(Tensor(a) tensor) -> Tensor(a)", &dense_rows);
}

}  // namespace polytrace::ops
