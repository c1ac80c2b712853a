// A rotary embedding: x * cosines + turned(x) * sines, where turning makes (-b, a) of each pair
// (a, b). A pair is two neighbours, or with `halves` one element from each half of a row. `x` is
// `parts` joined along `dim`, which is not the last, and the tables broadcast to it.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include "ops/references.h"

namespace polytrace::ops {
namespace {

constexpr int64_t kRotaryRank = 4;

at::Tensor rotary(at::TensorList parts, const at::Tensor& cosines, const at::Tensor& sines,
                  bool halves, int64_t dim, std::optional<at::ScalarType> dtype) {
  const at::Tensor x = widened(at::cat(parts, dim));
  const int64_t pair = halves ? -2 : -1;
  const auto sides =
      x.unflatten(-1, halves ? at::DimVector{2, -1} : at::DimVector{-1, 2}).unbind(pair);
  const at::Tensor turned = at::stack({sides[1].neg(), sides[0]}, pair).flatten(-2);
  return x.mul(cosines).add(turned.mul(sines)).to(dtype.value_or(parts[0].scalar_type()));
}

}  // namespace

Layout rotary_layout(at::TensorList parts, int64_t dim) {
  const at::Tensor& first = parts.at(0);
  TORCH_CHECK(
      first.dim() <= kRotaryRank && dim >= 0 && dim < first.dim() - 1 && first.size(-1) % 2 == 0,
      "polytrace: cannot turn the pairs of ", first.sizes());
  at::DimVector sizes(first.sizes());
  int64_t length = 0;
  for (const at::Tensor& part : parts) {
    length += sizes[dim] = part.size(dim);
    TORCH_CHECK(part.sizes().equals(sizes), "polytrace: cannot join ", first.sizes(), " and ",
                part.sizes());
  }
  sizes[dim] = length;
  const at::DimVector strides(at::infer_dense_strides(sizes, first.strides()));
  return {sizes, strides.back() == 1 ? strides : at::DimVector(c10::contiguous_strides(sizes))};
}

void for_each_rotated_part(at::TensorList parts, const at::Tensor& cosines, const at::Tensor& sines,
                           int64_t dim, const at::Tensor& output,
                           c10::function_ref<void(const RotatedPart&)> rotate) {
  const auto table_of = [&](const at::Tensor& given) {
    at::DimVector sizes(given.sizes().begin(), given.sizes().end() - (given.dim() > 0 ? 1 : 0));
    sizes.push_back(output.size(-1));
    return given.to(at::kFloat).expand(sizes).contiguous().expand_as(output);
  };
  const auto padded = [](at::Tensor tensor) {
    while (tensor.dim() < kRotaryRank) tensor = tensor.unsqueeze(0);
    return tensor;
  };
  const at::Tensor all_cosines = table_of(cosines);
  const at::Tensor all_sines = table_of(sines);
  int64_t start = 0;
  for (const at::Tensor& part : parts) {
    const auto share = [&](const at::Tensor& whole) {
      return padded(whole.narrow(dim, start, part.size(dim)));
    };
    rotate({padded(part), share(all_cosines), share(all_sines), share(output)});
    start += part.size(dim);
  }
}

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "rotary(Tensor[] parts, Tensor cosines, Tensor sines, bool halves=False, int dim=0, "
      "ScalarType? dtype=None) -> Tensor",
      &rotary);
}

}  // namespace polytrace::ops
