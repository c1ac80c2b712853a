#include <ATen/core/LegacyTypeDispatch.h>

#include "backends/cpu/convolution.h"
#include "backends/cpu/operands.h"
#include "backends/cpu/operators.h"
#include "ops/references.h"

namespace polytrace::cpu::operators {
namespace {

// The frames of a video, each dense and channels-last, wherever they lie.
class Frames {
 public:
  explicit Frames(const at::Tensor& video) : strides_{video.stride(0), video.stride(2)} {
    const int64_t channels = video.size(kChannels);
    const auto has_stride = [&](int64_t dim, int64_t stride) {
      return video.size(dim) == 1 || video.stride(dim) == stride;
    };
    if (!video.is_neg() && !video._is_zerotensor() && has_stride(kChannels, 1) &&
        has_stride(4, channels) && has_stride(3, video.size(4) * channels)) {
      data_ = source_of(video);
      return;
    }
    data_ = copy_.emplace(video, kChannels).data();
    const at::DimVector strides = dense_strides(video.sizes(), kChannels);
    strides_ = {strides[0], strides[2]};
  }

  [[nodiscard]] Source at(int64_t sample, int64_t frame) const {
    return data_ + (sample * strides_[0] + frame * strides_[1]);
  }

 private:
  std::optional<Dense> copy_;
  Source data_;
  std::array<int64_t, 2> strides_;
};

// `dim` counts from the first dimension after the channels.
cpu::Axis describe_axis(const at::Tensor& input, const at::Tensor& weight, at::IntArrayRef stride,
                        at::IntArrayRef padding, at::IntArrayRef upsampled, int64_t dim) {
  cpu::Axis axis{.source = input.size(2 + dim),
                 .image = upsampled.empty() ? input.size(2 + dim) : upsampled[dim],
                 .kernel = weight.size(2 + dim),
                 .stride = stride[dim],
                 .padding = padding[2 * dim]};
  const int64_t after = padding[2 * dim + 1];
  TORCH_CHECK(axis.stride > 0, "polytrace: stride must be positive, but is ", stride);
  TORCH_CHECK(std::min(axis.padding, after) >= 0 && std::max(axis.padding, after) <= INT32_MAX,
              "polytrace: padding must be from 0 to 2^31 - 1, but is ", padding);
  TORCH_CHECK(axis.image > 0 && axis.image <= 2 * axis.source, "polytrace: upsampled sizes ",
              upsampled, " must be positive and at most twice those of the input, ", input.sizes());
  const int64_t padded = axis.padding + axis.image + after;
  TORCH_CHECK(padded >= axis.kernel, "polytrace: a kernel of ", axis.kernel,
              " does not fit a padded side of ", padded);
  axis.output = (padded - axis.kernel) / axis.stride + 1;
  return axis;
}

}  // namespace

at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                  at::IntArrayRef stride, at::IntArrayRef padding, const OptionalTensor& affine,
                  bool silu, at::IntArrayRef upsampled, const OptionalTensor& sample_bias,
                  const OptionalTensor& residual) {
  check_operand(input, "input", 4);
  check_operand(weight, "weight", 4);
  TORCH_CHECK(input.dim() == 4 && weight.dim() == 4 && input.size(1) == weight.size(1),
              "polytrace: cannot convolve an input of ", input.sizes(), " with a weight of ",
              weight.sizes());
  TORCH_CHECK(
      stride.size() == 2 && padding.size() == 4 && (upsampled.empty() || upsampled.size() == 2),
      "polytrace: conv2d takes 2 strides, 4 paddings and 0 or 2 upsampled sizes");
  cpu::Convolution conv{.batch = input.size(0),
                        .channels = input.size(1),
                        .filters = weight.size(0),
                        .y = describe_axis(input, weight, stride, padding, upsampled, 0),
                        .x = describe_axis(input, weight, stride, padding, upsampled, 1),
                        .upsampled = !upsampled.empty()};
  const std::array sizes{conv.batch, conv.filters, conv.y.output, conv.x.output};
  if (conv.taps() == 1 && stride.equals({1, 1}) && padding.equals({0, 0, 0, 0}) &&
      !conv.upsampled && !affine && !sample_bias) {
    const Dense pixels(input, kChannels);
    const Dense residuals(residual, "residual", sizes, kChannels, input.scalar_type());
    at::Tensor output = dense_empty(sizes, kChannels, input.scalar_type());
    mix_channels(pixels.data(), weight, bias, residuals.data(), output);
    return output;
  }
  const bool shared_bias =
      sample_bias.has_value() && sample_bias->dim() == 4 && sample_bias->size(0) == 1;
  conv.weight_channels_last = is_dense(weight, kChannels);

  const Dense pixels(input, kChannels);
  const Dense weights(weight, conv.weight_channels_last ? kChannels : 3);
  const Dense map(affine, "affine", {conv.batch, 2, conv.channels}, 2);
  const Dense biases(bias, "bias", {conv.filters}, 0);
  const Dense sample_biases(sample_bias, "sample_bias",
                            {shared_bias ? 1 : conv.batch, conv.filters, 1, 1}, 3);
  const Dense residuals(residual, "residual", sizes, kChannels, input.scalar_type());
  at::Tensor output = dense_empty(sizes, kChannels, input.scalar_type());
  conv.input = pixels.data();
  conv.weight = weights.data();
  conv.affine = map.floats();
  conv.silu = silu && conv.affine != nullptr;
  conv.bias = biases.floats();
  conv.sample_bias = sample_biases.floats();
  conv.sample_bias_stride = shared_bias ? 0 : conv.filters;
  conv.residual = residuals.data();
  conv.output = target_of(output);
  cpu::convolve(conv, cpu::choose_algorithm(conv));
  return output;
}

at::Tensor conv3d(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                  at::IntArrayRef stride, at::IntArrayRef padding, const OptionalTensor& earlier,
                  const OptionalTensor& residual) {
  const bool has_earlier = earlier.has_value() && earlier->defined();
  const at::Tensor& start = has_earlier ? *earlier : input;
  for (const at::Tensor* operand : {&input, &start, &weight})
    check_operand(*operand, "an operand", 5);
  TORCH_CHECK(input.dim() == 5 && weight.dim() == 5 && input.size(1) == weight.size(1) &&
                  start.sizes().equals(
                      {input.size(0), input.size(1), start.size(2), input.size(3), input.size(4)}),
              "polytrace: cannot convolve frames of ", start.sizes(), " and ", input.sizes(),
              " with a weight of ", weight.sizes());
  const int64_t kernel = weight.size(2);
  const int64_t first_own = has_earlier ? start.size(2) : 0;
  const int64_t length = first_own + input.size(2);
  TORCH_CHECK(stride.size() == 3 && padding.size() == 6 && stride[0] > 0 &&
                  std::min(padding[0], padding[1]) >= 0 &&
                  std::max(padding[0], padding[1]) < kernel &&
                  padding[0] + length + padding[1] >= kernel,
              "polytrace: conv3d takes 3 strides and 6 paddings, and a frame under each kernel");
  const int64_t outputs = (padding[0] + length + padding[1] - kernel) / stride[0] + 1;
  cpu::Convolution conv{.filters = weight.size(0),
                        .y = describe_axis(input, weight, stride, padding, {}, 1),
                        .x = describe_axis(input, weight, stride, padding, {}, 2)};
  const std::array sizes{input.size(0), conv.filters, outputs, conv.y.output, conv.x.output};

  const Dense weights(weight, 4);
  // Frames of padding are left out, which only finite weights allow.
  if ((padding[0] + padding[1] > 0 && !is_finite(weights.data(), weight.numel())) ||
      start.dtype() != input.dtype()) {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    return ops::conv3d(input, weight, bias, stride, padding, earlier, residual);
  }
  const Frames own(input);
  const Frames before = has_earlier ? Frames(start) : own;
  const Dense biases(bias, "bias", {conv.filters}, 0);
  const Dense residuals(residual, "residual", sizes, kChannels, input.scalar_type());
  at::Tensor output = dense_empty(sizes, kChannels, input.scalar_type());
  conv.input = own.at(0, 0);
  conv.weight = weights.data();
  conv.bias = biases.floats();

  const auto taps_of = [&](int64_t frame) {
    const int64_t corner = frame % outputs * stride[0] - padding[0];
    return std::pair(std::max<int64_t>(-corner, 0), std::min(kernel, length - corner));
  };
  // A run of the output's frames that have the same taps outside the padding is one batch.
  std::vector<Source> frames;
  for (int64_t first = 0, next = 0; first < sizes[0] * outputs; first = next) {
    const auto taps = taps_of(first);
    for (frames.clear(); next < sizes[0] * outputs && taps_of(next) == taps; ++next) {
      for (int64_t tap = taps.first; tap < taps.second; ++tap) {
        const int64_t frame = next % outputs * stride[0] - padding[0] + tap;
        frames.push_back(frame < first_own ? before.at(next / outputs, frame)
                                           : own.at(next / outputs, frame - first_own));
      }
    }
    const int64_t offset = first * conv.y.output * conv.x.output * conv.filters;
    conv.batch = next - first;
    conv.time = {kernel, taps.first, taps.second - taps.first, frames.data()};
    conv.channels = conv.time.taps * input.size(kChannels);
    conv.residual = residuals.data() ? residuals.data() + offset : Source();
    conv.output = target_of(output) + offset;
    cpu::convolve(conv, cpu::choose_algorithm(conv));
  }
  return output;
}

}  // namespace polytrace::cpu::operators
