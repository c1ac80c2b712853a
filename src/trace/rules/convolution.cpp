// Convolutions in one to three dimensions, batched or not.
#include "trace/rules/families.h"

namespace polytrace::trace::rules {
namespace {

enum class Kind : uint8_t { Padded, SameSize, Transposed };

Expr output_length(const Call& call, Kind kind, size_t axis, const Expr& length,
                   const Expr& kernel) {
  if (kind == Kind::SameSize) return length;
  const Expr stride = call.per_axis("stride", axis, 1);
  const Expr padding = 2 * call.per_axis("padding", axis, 0);
  const Expr reach = call.per_axis("dilation", axis, 1) * (kernel - 1) + 1;
  if (kind == Kind::Padded) return floor_div(length + padding - reach, stride) + 1;
  return (length - 1) * stride - padding + reach + call.per_axis("output_padding", axis, 0);
}

Shapes convolve(const Call& call, Kind kind) {
  Shape result = call.shape("input");
  const Shape& weight = call.shape("weight");
  const Expr& groups = call.number("groups");
  const bool transposed = kind == Kind::Transposed;
  const size_t channel_dim = result.size() + 1 - weight.size();
  Expr& channels = result.at(channel_dim);
  call.require_equal(channels, transposed ? weight.at(0) : weight.at(1) * groups);
  channels = transposed ? weight.at(1) * groups : weight.at(0);
  if (call.has("bias")) call.require_equal(call.shape("bias").at(0), channels);
  for (size_t axis = 0; axis + 2 < weight.size(); ++axis) {
    Expr& length = result[channel_dim + 1 + axis];
    length = output_length(call, kind, axis, length, weight[2 + axis]);
  }
  return {result};
}

Shapes convolution(const Call& call) {
  return convolve(call, call.flag("transposed") ? Kind::Transposed : Kind::Padded);
}

Shapes named_padding(const Call& call) {
  return convolve(call, call.text("padding") == "same" ? Kind::SameSize : Kind::Padded);
}

Shapes transposed(const Call& call) { return convolve(call, Kind::Transposed); }

}  // namespace

Rules convolution_rules() {
  return {
      {convolution, "conv1d conv2d conv3d convolution _convolution _convolution.deprecated"},
      {named_padding, "conv1d.padding conv2d.padding conv3d.padding _convolution_mode"},
      {transposed, "conv_transpose1d conv_transpose2d.input conv_transpose3d.input"},
  };
}

}  // namespace polytrace::trace::rules
