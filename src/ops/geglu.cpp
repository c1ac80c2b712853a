// The first half of the last dimension times the exact GELU of the second half.
#include <ATen/ops/gelu.h>
#include <torch/library.h>

namespace polytrace::ops {
namespace {

at::Tensor geglu(const at::Tensor& input) {
  const std::vector<at::Tensor> halves = input.chunk(2, -1);
  return halves.at(0).mul(at::gelu(halves.at(1)));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(polytrace, library) { library.def("geglu(Tensor input) -> Tensor", &geglu); }

}  // namespace polytrace::ops
