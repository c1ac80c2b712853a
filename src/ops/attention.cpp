// Attention over [batch, heads, length, width], and what PyTorch's own needs.
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/library.h>

#include "ops/references.h"

namespace polytrace::ops {
namespace {

at::Tensor joined(at::TensorList parts) { return parts.size() == 1 ? parts[0] : at::cat(parts, 2); }

at::Tensor dense_rows(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

}  // namespace

// Each list is joined along the length. Several heads of queries may share one of keys and values.
// PyTorch's fused and unfused kernels differ where a score is not finite.
at::Tensor attention(at::TensorList queries, at::TensorList keys, at::TensorList values,
                     std::optional<double> scale, bool unfused,
                     const std::optional<at::Tensor>& mask, bool causal) {
  const at::Tensor query = joined(queries);
  const at::Tensor key = joined(keys);
  const bool shares = key.size(1) != query.size(1);
  if (!unfused) {
    return at::scaled_dot_product_attention(query, key, joined(values), mask, 0, causal, scale,
                                            shares);
  }
  return std::get<0>(at::_scaled_dot_product_attention_math(query, key, joined(values), mask, 0,
                                                            causal, {}, scale, shares));
}

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "attention(Tensor[] queries, Tensor[] keys, Tensor[] values, float? scale=None, "
      "bool unfused=False, Tensor? mask=None, bool causal=False) -> Tensor",
      &attention);
  library.def("dense_rows(Tensor(a) tensor) -> Tensor(a)", &dense_rows);
}

}  // namespace polytrace::ops
