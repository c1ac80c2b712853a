#include "ops/int8_product.h"

#include <ATen/ops/_int_mm.h>

#include "ops/row_scales.h"

namespace polytrace::ops {
namespace {

std::pair<at::Tensor, at::Tensor> round_rows(const at::Tensor& matrix) {
  const at::Tensor rotated = rotate_rows(matrix.to(at::kFloat));
  const at::Tensor scales =
      rotated.abs().amax(1, /*keepdim=*/true).clamp_min(kLeastMagnitude).mul(kInt8Scale);
  return {rotated.div(scales).round().to(at::kChar), scales};
}

}  // namespace

at::Tensor rotate_rows(const at::Tensor& matrix) {
  at::Tensor x = matrix;
  for (int64_t parts = 4; parts <= kRotatedColumns; parts *= 4) {
    x = x.reshape({-1, 4, matrix.size(1) / parts});
    x = x.sum(1, /*keepdim=*/true).mul(0.5).sub(x);
  }
  return x.reshape(matrix.sizes());
}

at::Tensor int8_product(const at::Tensor& input, const at::Tensor& weight) {
  const auto [rows, row_scales] = round_rows(input.reshape({-1, input.size(-1)}));
  const auto [filters, filter_scales] = round_rows(weight);
  const at::Tensor product = at::_int_mm(rows, filters.t()).mul(row_scales).mul(filter_scales.t());
  return product.unflatten(0, input.sizes().slice(0, input.dim() - 1));
}

}  // namespace polytrace::ops
