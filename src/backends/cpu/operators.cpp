// Checks the operators' arguments and lays them out for the kernels.
#include "backends/cpu/operators.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/scaled_dot_product_attention.h>

#include <cmath>

#include "backends/cpu/arena.h"
#include "backends/cpu/attention.h"
#include "backends/cpu/convolution.h"
#include "backends/cpu/normalization.h"
#include "backends/cpu/pointwise.h"

namespace polytrace::cpu::operators {
namespace {

// A dense layout is contiguous but for one dimension, which is moved innermost.
constexpr int64_t kChannels = 1;
int64_t last(const at::Tensor& tensor) { return tensor.dim() - 1; }

at::DimVector dense_strides(at::IntArrayRef sizes, int64_t innermost) {
  at::DimVector strides(sizes.size(), 1);
  int64_t stride = sizes[innermost];
  for (int64_t dim = std::ssize(sizes) - 1; dim >= 0; --dim) {
    if (dim == innermost) continue;
    strides[dim] = stride;
    stride *= sizes[dim];
  }
  return strides;
}

at::Tensor dense_empty(at::IntArrayRef sizes, int64_t innermost) {
  return arena_empty(sizes, dense_strides(sizes, innermost));
}

bool is_dense(const at::Tensor& tensor, int64_t innermost) {
  if (tensor.is_neg() || tensor._is_zerotensor()) return false;
  if (innermost == last(tensor)) return tensor.is_contiguous();
  const at::DimVector strides = dense_strides(tensor.sizes(), innermost);
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) != 1 && tensor.stride(dim) != strides[dim]) return false;
  }
  return true;
}

void check_operand(const at::Tensor& tensor, const char* name, int64_t least_rank) {
  TORCH_CHECK(tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
                  !tensor.is_nested() && tensor.scalar_type() == at::kFloat,
              "polytrace: ", name, " must be a strided float32 CPU tensor");
  TORCH_CHECK(tensor.dim() >= least_rank, "polytrace: ", name, " must have at least ", least_rank,
              " dimensions, but has sizes ", tensor.sizes());
  TORCH_CHECK(tensor.numel() > 0, "polytrace: ", name, " is empty, with sizes ", tensor.sizes());
}

// A tensor's values in a dense layout: in place if they are so already, and otherwise a copy.
class Dense {
 public:
  Dense(const at::Tensor& tensor, int64_t innermost) { read(tensor, innermost); }

  // An optional operand, which must have the given sizes.
  Dense(const OptionalTensor& tensor, const char* name, at::IntArrayRef sizes, int64_t innermost) {
    if (!tensor.has_value() || !tensor->defined()) return;
    check_operand(*tensor, name, 0);
    TORCH_CHECK(tensor->sizes() == sizes, "polytrace: ", name, " must have sizes ", sizes,
                ", but has ", tensor->sizes());
    read(*tensor, innermost);
  }

  [[nodiscard]] const float* data() const { return data_; }

 private:
  void read(const at::Tensor& tensor, int64_t innermost) {
    if (is_dense(tensor, innermost)) {
      data_ = tensor.const_data_ptr<float>();
      return;
    }
    copy_ = dense_empty(tensor.sizes(), innermost);
    data_ = copy_.const_data_ptr<float>();
    if (innermost == kChannels && is_dense(tensor, last(tensor))) {
      transpose(tensor, tensor.size(0), tensor.size(kChannels));
    } else if (innermost == last(tensor) && innermost > 0 && is_dense(tensor, innermost - 1)) {
      transpose(tensor, tensor.numel() / tensor.size(-1) / tensor.size(-2), tensor.size(-1));
    } else {
      const at::AutoDispatchBelowADInplaceOrView no_autograd;
      copy_.copy_(tensor);
    }
  }

  void transpose(const at::Tensor& tensor, int64_t matrices, int64_t rows) {
    cpu::transpose(
        {tensor.const_data_ptr<float>(), matrices, rows, tensor.numel() / matrices / rows},
        copy_.mutable_data_ptr<float>());
  }

  at::Tensor copy_;
  const float* data_ = nullptr;
};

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
      data_ = video.const_data_ptr<float>();
      return;
    }
    data_ = copy_.emplace(video, kChannels).data();
    const at::DimVector strides = dense_strides(video.sizes(), kChannels);
    strides_ = {strides[0], strides[2]};
  }

  [[nodiscard]] const float* at(int64_t sample, int64_t frame) const {
    return data_ + sample * strides_[0] + frame * strides_[1];
  }

 private:
  std::optional<Dense> copy_;
  const float* data_;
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

at::DimVector with_last_size(const at::Tensor& tensor, int64_t size) {
  at::DimVector sizes(tensor.sizes());
  sizes.back() = size;
  return sizes;
}

at::Tensor with_dense_rows(const at::Tensor& tensor, const char* name) {
  check_operand(tensor, name, 4);
  if (tensor.stride(-1) == 1 && !tensor.is_neg() && !tensor._is_zerotensor()) return tensor;
  return dense_empty(tensor.sizes(), last(tensor)).copy_(tensor);
}

cpu::HeadRows head_rows(const at::Tensor& tensor) {
  return {tensor.const_data_ptr<float>(),
          tensor.stride(0),
          tensor.stride(1),
          tensor.stride(2),
          tensor.size(2),
          tensor.size(3)};
}

}  // namespace

at::Tensor group_norm_affine(const at::Tensor& input, int64_t groups, const OptionalTensor& weight,
                             const OptionalTensor& bias, double eps) {
  check_operand(input, "input", 2);
  const int64_t batch = input.size(0);
  const int64_t channels = input.size(kChannels);
  TORCH_CHECK(groups > 0 && channels % groups == 0, "polytrace: ", channels,
              " channels do not divide into ", groups, " groups");
  const bool channels_last = is_dense(input, kChannels) || !is_dense(input, last(input));
  const Dense values(input, channels_last ? kChannels : last(input));
  const Dense scale(weight, "weight", {channels}, 0);
  const Dense shift(bias, "bias", {channels}, 0);
  at::Tensor affine = dense_empty({batch, 2, channels}, 2);
  cpu::group_norm_affine({.batch = batch,
                          .channels = channels,
                          .pixels = input.numel() / batch / channels,
                          .groups = groups,
                          .channels_last = channels_last,
                          .input = values.data(),
                          .parameters = {scale.data(), shift.data(), eps}},
                         affine.mutable_data_ptr<float>());
  return affine;
}

at::Tensor apply_affine(const at::Tensor& input, const at::Tensor& affine, bool silu) {
  check_operand(input, "input", 3);
  check_operand(affine, "affine", 3);
  const int64_t batch = input.size(0);
  const int64_t channels = input.size(kChannels);
  const Dense map(affine, "affine", {batch, 2, channels}, 2);
  const Dense values(input, kChannels);
  at::Tensor output = dense_empty(input.sizes(), kChannels);
  cpu::apply_affine({values.data(), batch, input.numel() / batch / channels, channels}, map.data(),
                    silu, output.mutable_data_ptr<float>());
  return output;
}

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
  const bool shared_bias =
      sample_bias.has_value() && sample_bias->dim() == 4 && sample_bias->size(0) == 1;
  conv.weight_channels_last = is_dense(weight, kChannels);

  const Dense pixels(input, kChannels);
  const Dense weights(weight, conv.weight_channels_last ? kChannels : 3);
  const Dense map(affine, "affine", {conv.batch, 2, conv.channels}, 2);
  const Dense biases(bias, "bias", {conv.filters}, 0);
  const Dense sample_biases(sample_bias, "sample_bias",
                            {shared_bias ? 1 : conv.batch, conv.filters, 1, 1}, 3);
  const Dense residuals(residual, "residual", sizes, kChannels);
  at::Tensor output = dense_empty(sizes, kChannels);
  conv.input = pixels.data();
  conv.weight = weights.data();
  conv.affine = map.data();
  conv.silu = silu && conv.affine != nullptr;
  conv.bias = biases.data();
  conv.sample_bias = sample_biases.data();
  conv.sample_bias_stride = shared_bias ? 0 : conv.filters;
  conv.residual = residuals.data();
  conv.output = output.mutable_data_ptr<float>();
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

  const Frames own(input);
  const Frames before = has_earlier ? Frames(start) : own;
  const Dense weights(weight, 4);
  const Dense biases(bias, "bias", {conv.filters}, 0);
  const Dense residuals(residual, "residual", sizes, kChannels);
  at::Tensor output = dense_empty(sizes, kChannels);
  conv.weight = weights.data();
  conv.bias = biases.data();

  const auto taps_of = [&](int64_t frame) {
    const int64_t corner = frame % outputs * stride[0] - padding[0];
    return std::pair(std::max<int64_t>(-corner, 0), std::min(kernel, length - corner));
  };
  // A run of the output's frames that have the same taps outside the padding is one batch.
  std::vector<const float*> frames;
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
    conv.residual = residuals.data() == nullptr ? nullptr : residuals.data() + offset;
    conv.output = output.mutable_data_ptr<float>() + offset;
    cpu::convolve(conv, cpu::choose_algorithm(conv));
  }
  return output;
}

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                  const OptionalTensor& residual) {
  check_operand(input, "input", 1);
  check_operand(weight, "weight", 2);
  TORCH_CHECK(weight.dim() == 2 && input.size(-1) == weight.size(1),
              "polytrace: cannot multiply an input of ", input.sizes(), " by a weight of ",
              weight.sizes());
  const int64_t rows = input.numel() / input.size(-1);
  const at::DimVector sizes = with_last_size(input, weight.size(0));
  const Dense values(input, last(input));
  const Dense weights(weight, 1);
  const Dense biases(bias, "bias", {weight.size(0)}, 0);
  const Dense residuals(residual, "residual", sizes, last(input));
  at::Tensor output = dense_empty(sizes, last(input));
  cpu::convolve({.channels = weight.size(1),
                 .filters = weight.size(0),
                 .x = {.source = rows, .image = rows, .output = rows},
                 .input = values.data(),
                 .weight = weights.data(),
                 .bias = biases.data(),
                 .residual = residuals.data(),
                 .output = output.mutable_data_ptr<float>()},
                cpu::Algorithm::kDirect);
  return output;
}

at::Tensor attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                     std::optional<double> scale, bool unfused) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const at::Tensor queries = with_dense_rows(query, "query");
  const at::Tensor keys = with_dense_rows(key, "key");
  const at::Tensor values = with_dense_rows(value, "value");
  const int64_t batch = query.size(0);
  const int64_t heads = query.size(1);
  const int64_t length = query.size(2);
  const int64_t width = value.size(3);
  TORCH_CHECK(query.dim() == 4 && key.sizes().equals({batch, heads, key.size(2), query.size(3)}) &&
                  value.sizes().equals({batch, heads, key.size(2), width}),
              "polytrace: queries of ", query.sizes(), " cannot attend to keys of ", key.sizes(),
              " and values of ", value.sizes());
  at::Tensor output =
      arena_empty({batch, heads, length, width}, {length * heads * width, width, heads * width, 1});
  if (cpu::attend({batch, heads, head_rows(queries), head_rows(keys), head_rows(values),
                   scale.value_or(1 / std::sqrt(static_cast<double>(query.size(3)))),
                   output.mutable_data_ptr<float>()})) {
    return output;
  }
  // PyTorch has its own rules for infinite scores.
  if (unfused) {
    return std::get<0>(
        at::_scaled_dot_product_attention_math(query, key, value, {}, 0, false, {}, scale));
  }
  return at::scaled_dot_product_attention(queries, keys, values, {}, 0, false, scale);
}

at::Tensor geglu(const at::Tensor& input) {
  check_operand(input, "input", 1);
  TORCH_CHECK(input.size(-1) % 2 == 0, "polytrace: geglu needs an even last size, but got ",
              input.sizes());
  const int64_t width = input.size(-1) / 2;
  const Dense values(input, last(input));
  at::Tensor output = dense_empty(with_last_size(input, width), last(input));
  cpu::geglu(values.data(), output.numel() / width, width, output.mutable_data_ptr<float>());
  return output;
}

std::tuple<at::Tensor, at::Tensor> add_layer_norm(const at::Tensor& input,
                                                  const at::Tensor& residual,
                                                  const OptionalTensor& weight,
                                                  const OptionalTensor& bias, double eps) {
  check_operand(input, "input", 1);
  const int64_t width = input.size(-1);
  const Dense values(input, last(input));
  const Dense residuals(residual, "residual", input.sizes(), last(input));
  const Dense scale(weight, "weight", {width}, 0);
  const Dense shift(bias, "bias", {width}, 0);
  at::Tensor sum = residual.defined() ? dense_empty(input.sizes(), last(input)) : at::Tensor();
  at::Tensor output = dense_empty(input.sizes(), last(input));
  cpu::layer_norm({.rows = input.numel() / width,
                   .width = width,
                   .input = values.data(),
                   .residual = residuals.data(),
                   .parameters = {scale.data(), shift.data(), eps},
                   .sum = sum.defined() ? sum.mutable_data_ptr<float>() : nullptr,
                   .output = output.mutable_data_ptr<float>()});
  return {sum, output};
}

at::Tensor layer_norm(const at::Tensor& input, const OptionalTensor& weight,
                      const OptionalTensor& bias, double eps) {
  return std::get<1>(add_layer_norm(input, {}, weight, bias, eps));
}

}  // namespace polytrace::cpu::operators
