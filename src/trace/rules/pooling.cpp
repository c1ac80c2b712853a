// Pooling over fixed windows and to a given size.
#include "trace/rules/families.h"

namespace polytrace::trace::rules {
namespace {

template <size_t kAxes>
Shapes pool(const Call& call) {
  Shape result = call.shape(0);
  const bool ceil_mode = call.flag("ceil_mode");
  for (size_t axis = 0; axis < kAxes; ++axis) {
    const Expr kernel = call.per_axis("kernel_size", axis, 1);
    const Expr stride = call.per_axis("stride", axis, kernel);
    const Expr padding = call.per_axis("padding", axis, 0);
    // How far from the input's length the last window may start, counting the leading padding.
    Expr slack = 2 * padding - call.per_axis("dilation", axis, 1) * (kernel - 1) - 1;
    // Rounding up lets a window overhang, but it must still start inside the input.
    if (ceil_mode) slack = call.smaller(slack + stride - 1, padding - 1);
    Expr& length = result.at(result.size() - kAxes + axis);
    length = floor_div(length + slack, stride) + 1;
  }
  return Shapes(call.result_count(), result);
}

template <size_t kAxes>
Shapes adaptive_pool(const Call& call) {
  Shape result = without_last(call.shape(0), kAxes);
  for (size_t axis = 0; axis < kAxes; ++axis)
    result.push_back(call.per_axis("output_size", axis, 1));
  return Shapes(call.result_count(), result);
}

}  // namespace

Rules pooling_rules() {
  return {
      {pool<1>, "avg_pool1d max_pool1d max_pool1d_with_indices"},
      {pool<2>, "avg_pool2d max_pool2d max_pool2d_with_indices"},
      {pool<3>, "avg_pool3d max_pool3d max_pool3d_with_indices"},
      {adaptive_pool<1>, "adaptive_avg_pool1d adaptive_max_pool1d"},
      {adaptive_pool<2>, "adaptive_avg_pool2d adaptive_max_pool2d _adaptive_avg_pool2d"},
      {adaptive_pool<3>, "adaptive_avg_pool3d adaptive_max_pool3d _adaptive_avg_pool3d"},
  };
}

}  // namespace polytrace::trace::rules
