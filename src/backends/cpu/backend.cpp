#include "backends/cpu/backend.h"

#include "backends/cpu/operators.h"

namespace polytrace::cpu {
namespace {

using ops::kernel;

// The convolution before it adds them for free.
bool has_no_biases(const ir::Program& /*program*/, const ir::Node& norm) {
  return norm["bias"].is_none() && norm["sample_bias"].is_none();
}

// With so few channels, most lanes of a vector would idle.
bool fills_vectors(const ir::Program& program, const ir::Node& convolution) {
  constexpr int64_t kFewestPairs = 12;
  const auto& filters = program[convolution["weight"]].sizes;
  return filters[0] * filters[1] >= kFewestPairs;
}

bool convolves_frames(const ir::Program& program, const ir::Node& convolution) {
  const auto padding = convolution["padding"].constant.toDimVector();
  return fills_vectors(program, convolution) &&
         std::max(padding[0], padding[1]) < program[convolution["weight"]].sizes[2];
}

at::Tensor group_norm(const at::Tensor& input, int64_t groups,
                      const std::optional<at::Tensor>& weight,
                      const std::optional<at::Tensor>& shift, double eps, bool silu,
                      const std::optional<at::Tensor>& /*bias*/,
                      const std::optional<at::Tensor>& /*sample_bias*/) {
  return operators::apply_affine(
      input, operators::group_norm_affine(input, groups, weight, shift, eps), silu);
}

}  // namespace

const ops::Backend& backend() {
  // Never destroyed, since plans that hold its kernels may outlive any static object.
  static const auto* const instance =
      new ops::Backend("cpu", {at::kFloat}, /*rows_to_repay_joining=*/8,
                       {kernel("polytrace::add_layer_norm", &operators::add_layer_norm),
                        ir::Kernel{"polytrace::all_gather_and_add"},
                        kernel("polytrace::attention", &operators::attention),
                        kernel("polytrace::conv2d", &operators::conv2d, fills_vectors),
                        kernel("polytrace::conv3d", &operators::conv3d, convolves_frames),
                        kernel("polytrace::geglu", &operators::geglu),
                        kernel("polytrace::group_norm", &group_norm, has_no_biases),
                        kernel("polytrace::group_norm_affine", &operators::group_norm_affine),
                        kernel("polytrace::layer_norm", &operators::layer_norm),
                        kernel("polytrace::linear", &operators::linear),
                        kernel("polytrace::pointwise", &operators::pointwise)});
  return *instance;
}

}  // namespace polytrace::cpu
