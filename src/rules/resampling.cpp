// Interpolation, and other ways of moving pixels between grids.
#include <cmath>

#include "rules/families.h"

namespace polytrace::rules {
namespace {

// PyTorch truncates a product of doubles, which is exact for a short binary fraction such as 2
// or 1.5.
Expr scaled(const Expr& length, const Expr& factor) {
  if (factor.type() == guards::Type::Int) return length * factor;
  constexpr int64_t kDenominator = 256;
  if (const auto constant = factor.as_constant()) {
    const double numerator = std::get<double>(*constant) * kDenominator;
    if (numerator == std::floor(numerator) && std::abs(numerator) <= 0x1p16) {
      return floor_div(length * static_cast<int64_t>(numerator), kDenominator);
    }
  }
  return Expr::make(guards::Op::Floor, {length * factor});
}

Shapes interpolate(const Query& query) {
  Shape result = query.shape(0);
  const bool has_size = query.has("output_size");
  for (size_t axis = 0; axis + 2 < result.size(); ++axis) {
    Expr& length = result[axis + 2];
    length = has_size ? query.per_axis("output_size", axis, length)
                      : scaled(length, query.per_axis("scale_factors", axis, 1));
  }
  return {result};
}

Expr divide_evenly(const Query& query, const Expr& size, const Expr& divisor) {
  query.require(eq(mod(size, divisor), 0));
  return floor_div(size, divisor);
}

Shapes pixel_shuffle(const Query& query) {
  const Shape& input = query.shape(0);
  const Expr& factor = query.number(1);
  Shape result = without_last(input, 3);
  result.push_back(divide_evenly(query, from_end(input, 3), factor * factor));
  for (const size_t count : {2, 1}) result.push_back(from_end(input, count) * factor);
  return {result};
}

Shapes pixel_unshuffle(const Query& query) {
  const Shape& input = query.shape(0);
  const Expr& factor = query.number(1);
  Shape result = without_last(input, 3);
  result.push_back(from_end(input, 3) * factor * factor);
  for (const size_t count : {2, 1})
    result.push_back(divide_evenly(query, from_end(input, count), factor));
  return {result};
}

Shapes grid_sample(const Query& query) {
  const Shape& input = query.shape("input");
  Shape result = without_last(query.shape("grid"), 1);
  query.require_equal(query.shape("grid").back(), std::ssize(input) - 2);
  result.at(0) = query.require_equal(input.at(0), result.at(0));
  result.insert(result.begin() + 1, input.at(1));
  return {result};
}

Shapes im2col(const Query& query) {
  const Shape& input = query.shape(0);
  Expr rows = from_end(input, 3);
  Expr columns = 1;
  for (const size_t axis : {0, 1}) {
    const Expr kernel = query.per_axis("kernel_size", axis, 1);
    const Expr padded = from_end(input, 2 - axis) + 2 * query.per_axis("padding", axis, 0);
    const Expr last_start = padded - query.per_axis("dilation", axis, 1) * (kernel - 1) - 1;
    rows = rows * kernel;
    columns = columns * (floor_div(last_start, query.per_axis("stride", axis, 1)) + 1);
  }
  Shape result = without_last(input, 3);
  result.insert(result.end(), {rows, columns});
  return {result};
}

}  // namespace

Rules resampling_rules() {
  return {
      {interpolate,
       "upsample_nearest1d upsample_nearest1d.vec upsample_nearest2d upsample_nearest2d.vec "
       "upsample_nearest3d upsample_nearest3d.vec _upsample_nearest_exact1d "
       "_upsample_nearest_exact1d.vec _upsample_nearest_exact2d _upsample_nearest_exact2d.vec "
       "_upsample_nearest_exact3d _upsample_nearest_exact3d.vec upsample_linear1d "
       "upsample_linear1d.vec upsample_bilinear2d upsample_bilinear2d.vec upsample_bicubic2d "
       "upsample_bicubic2d.vec upsample_trilinear3d upsample_trilinear3d.vec "
       "_upsample_bilinear2d_aa _upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa "
       "_upsample_bicubic2d_aa.vec"},
      {pixel_shuffle, "pixel_shuffle"},
      {pixel_unshuffle, "pixel_unshuffle"},
      {grid_sample, "grid_sampler grid_sampler_2d grid_sampler_3d"},
      {im2col, "im2col"},
  };
}

}  // namespace polytrace::rules
