// Pooling over fixed windows and to a given size.
#include "rules/families.h"

namespace polytrace::rules {
namespace {

template <size_t kAxes>
Shapes pool(const Query& query) {
  Shape result = query.shape(0);
  const bool ceil_mode = query.flag("ceil_mode");
  for (size_t axis = 0; axis < kAxes; ++axis) {
    const Expr kernel = query.per_axis("kernel_size", axis, 1);
    const Expr stride = query.per_axis("stride", axis, kernel);
    const Expr padding = query.per_axis("padding", axis, 0);
    // How far from the input's length the last window may start, counting the leading padding.
    Expr slack = 2 * padding - query.per_axis("dilation", axis, 1) * (kernel - 1) - 1;
    // Rounding up lets a window overhang, but it must still start inside the input.
    if (ceil_mode) slack = query.smaller(slack + stride - 1, padding - 1);
    Expr& length = result.at(result.size() - kAxes + axis);
    length = floor_div(length + slack, stride) + 1;
  }
  return Shapes(query.result_count(), result);
}

template <size_t kAxes>
Shapes adaptive_pool(const Query& query) {
  Shape result = without_last(query.shape(0), kAxes);
  for (size_t axis = 0; axis < kAxes; ++axis)
    result.push_back(query.per_axis("output_size", axis, 1));
  return Shapes(query.result_count(), result);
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

}  // namespace polytrace::rules
