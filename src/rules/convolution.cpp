// Convolutions in one to three dimensions, batched or not.
#include "rules/families.h"

namespace polytrace::rules {
namespace {

enum class Kind : uint8_t { Padded, SameSize, Transposed };

Expr output_length(const Query& query, Kind kind, size_t axis, const Expr& length,
                   const Expr& kernel) {
  if (kind == Kind::SameSize) return length;
  const Expr stride = query.per_axis("stride", axis, 1);
  const Expr padding = 2 * query.per_axis("padding", axis, 0);
  const Expr reach = query.per_axis("dilation", axis, 1) * (kernel - 1) + 1;
  if (kind == Kind::Padded) return floor_div(length + padding - reach, stride) + 1;
  return (length - 1) * stride - padding + reach + query.per_axis("output_padding", axis, 0);
}

Shapes convolve(const Query& query, Kind kind) {
  Shape result = query.shape("input");
  const Shape& weight = query.shape("weight");
  const Expr& groups = query.number("groups");
  const bool transposed = kind == Kind::Transposed;
  const size_t channel_dim = result.size() + 1 - weight.size();
  Expr& channels = result.at(channel_dim);
  query.require_equal(channels, transposed ? weight.at(0) : weight.at(1) * groups);
  channels = transposed ? weight.at(1) * groups : weight.at(0);
  if (query.has("bias")) query.require_equal(query.shape("bias").at(0), channels);
  for (size_t axis = 0; axis + 2 < weight.size(); ++axis) {
    Expr& length = result[channel_dim + 1 + axis];
    length = output_length(query, kind, axis, length, weight[2 + axis]);
  }
  return {result};
}

Shapes convolution(const Query& query) {
  return convolve(query, query.flag("transposed") ? Kind::Transposed : Kind::Padded);
}

Shapes named_padding(const Query& query) {
  return convolve(query, query.text("padding") == "same" ? Kind::SameSize : Kind::Padded);
}

Shapes transposed(const Query& query) { return convolve(query, Kind::Transposed); }

}  // namespace

Rules convolution_rules() {
  return {
      {convolution, "conv1d conv2d conv3d convolution _convolution _convolution.deprecated"},
      {named_padding, "conv1d.padding conv2d.padding conv3d.padding _convolution_mode"},
      {transposed, "conv_transpose1d conv_transpose2d.input conv_transpose3d.input"},
  };
}

}  // namespace polytrace::rules
