// The cast that autocast makes before a product. It shares autocast's cache of parameters' casts,
// so it costs what eager's does, and is stale exactly when that is.
#include <ATen/autocast_mode.h>
#include <torch/library.h>

namespace polytrace::ops {
namespace {

at::Tensor autocast(const at::Tensor& input, at::ScalarType dtype) {
  return at::autocast::cached_cast(dtype, input, input.device().type());
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def("autocast(Tensor input, ScalarType dtype) -> Tensor", &autocast);
}

}  // namespace polytrace::ops
