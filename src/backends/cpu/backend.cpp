#include "backends/cpu/backend.h"

#include "backends/cpu/operators.h"
#include "backends/cpu/processor.h"
#include "ops/element_of.h"

namespace polytrace::cpu {
namespace {

using ops::kernel;

bool is_float32(const ir::Program& program, const ir::Node& node) {
  return ir::all_values(node.arguments,
                        [&](ir::ValueId id) { return program.values[id].dtype == at::kFloat; });
}

// The convolution before it adds them for free.
bool has_no_biases(const ir::Program& /*program*/, const ir::Node& norm) {
  return norm["bias"].is_none() && norm["sample_bias"].is_none();
}

// Matrix tiles make PyTorch's products several times as fast as any in float32.
bool has_no_tiles(const ir::Program& program, const ir::Node& node) {
  const c10::ScalarType dtype = program[node.results[0]].dtype;
  return !(dtype == at::kBFloat16 && processor().bfloat16_tiles) &&
         !(dtype == at::kHalf && processor().float16_tiles);
}

bool multiplies(const ir::Program& program, const ir::Node& layer) {
  const c10::ScalarType weights = program[layer["weight"]].dtype;
  return (ops::is_computed(weights) || weights == at::kChar || weights == at::kFloat8_e4m3fn) &&
         (layer["int8"].is(1) || has_no_tiles(program, layer));
}

bool attends(const ir::Program& program, const ir::Node& attention) {
  const auto is_mask = [&](ir::ValueId id) {
    const ir::Value& mask = program.values[id];
    return mask.rank() > 0 && (mask.dtype == at::kBool || ops::is_computed(mask.dtype));
  };
  return has_no_tiles(program, attention) && ir::all_values({&attention["mask"], 1}, is_mask);
}

// With so few channels, most lanes of a vector would idle.
bool fills_vectors(const ir::Program& program, const ir::Node& convolution) {
  constexpr int64_t kFewestPairs = 12;
  const auto& filters = program[convolution["weight"]].sizes;
  return filters[0] * filters[1] >= kFewestPairs && has_no_tiles(program, convolution);
}

bool convolves_frames(const ir::Program& program, const ir::Node& convolution) {
  const auto padding = convolution["padding"].constant.toDimVector();
  return fills_vectors(program, convolution) &&
         std::max(padding[0], padding[1]) < program[convolution["weight"]].sizes[2];
}

// Others take a slow copy first, or leave most lanes idle.
bool has_long_rows(const ir::Program& program, const ir::Node& norm) {
  constexpr int64_t kShortestRow = 8;
  const ir::Value& input = program[norm["input"]];
  const int64_t dim = c10::maybe_wrap_dim(norm["dim"].constant.toInt(), input.rank());
  return input.rank() > 0 && (dim == 1 || dim == input.rank() - 1) &&
         input.sizes[dim] >= kShortestRow;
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
      new ops::Backend("cpu", /*mixes_types=*/true, /*rows_to_repay_joining=*/8,
                       {kernel("polytrace::add_layer_norm", &operators::add_layer_norm),
                        ir::Kernel{"polytrace::all_gather_and_add", {}, is_float32},
                        kernel("polytrace::attention", &operators::attention, attends, "mask"),
                        kernel("polytrace::conv2d", &operators::conv2d, fills_vectors),
                        kernel("polytrace::conv3d", &operators::conv3d, convolves_frames),
                        kernel("polytrace::geglu", &operators::geglu),
                        kernel("polytrace::group_norm", &group_norm, has_no_biases),
                        kernel("polytrace::group_norm_affine", &operators::group_norm_affine),
                        kernel("polytrace::layer_norm", &operators::layer_norm),
                        kernel("polytrace::linear", &operators::linear, multiplies, "weight"),
                        kernel("polytrace::normalize", &operators::normalize, has_long_rows),
                        kernel("polytrace::pointwise", &operators::pointwise),
                        kernel("polytrace::rms_norm", &operators::rms_norm),
                        kernel("polytrace::rotary", &operators::rotary)});
  return *instance;
}

}  // namespace polytrace::cpu
