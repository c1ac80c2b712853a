// Lays the operators' arguments out for the kernels.
#include "backends/cuda/backend.h"

#include <ATen/ops/conv2d.h>
#include <ATen/ops/linear.h>

#include "backends/cuda/operands.h"
#include "backends/cuda/transformers.h"

namespace polytrace::cuda {
namespace {

at::Tensor channels_to_back(const at::Tensor& image) { return image.movedim(1, -1); }
at::Tensor channels_to_front(const at::Tensor& pixels) { return pixels.movedim(-1, 1); }

// `Kernel` turns a 3x3 weight into one with `filters` filters of `side` x `side`.
template <class Kernel>
at::Tensor rearrange(const at::Tensor& weight, int64_t filters, int64_t side) {
  const int64_t channels = weight.size(1);
  Operands operands(weight, channels);
  const void* source = operands.read(weight, {weight.size(0), channels, 3, 3});
  const at::Tensor output = operands.make({filters, side, side, channels});
  const Tiling tiling = Tiling::of(1, weight.size(0), channels, operands.pack(), 4096, 1);
  operands.launch(Kernel{{tiling}, source, output.mutable_data_ptr()});
  return channels_to_front(output);
}

at::Tensor convolve(const at::Tensor& input, const at::Tensor& weight, at::IntArrayRef stride,
                    at::IntArrayRef padding) {
  const bool transposes = weight.size(2) == 3 && weight.size(3) == 3 && weight.is_contiguous();
  return at::conv2d(input.contiguous(at::MemoryFormat::ChannelsLast),
                    transposes ? rearrange<TransposeFilters>(weight, weight.size(0), 3) : weight,
                    {}, stride, padding);
}

// A 1x1 convolution as a matrix product, which adds its bias for free.
at::Tensor mix_channels(const at::Tensor& input, const at::Tensor& weight,
                        const MaybeTensor& bias) {
  return channels_to_front(
      at::linear(channels_to_back(input).contiguous(), weight.flatten(1), bias));
}

at::Tensor upsample_convolve(const at::Tensor& input, const at::Tensor& weight,
                             const MaybeTensor& bias) {
  const int64_t batch = input.size(0);
  const int64_t filters = weight.size(0);
  const int64_t height = 2 * input.size(2);
  const int64_t width = 2 * input.size(3);
  Operands operands(input, filters);
  const void* parities = operands.read(channels_to_back(
      convolve(input, rearrange<FoldFilters>(weight, 4 * filters, 2), {1, 1}, {1, 1})));
  const void* shift = operands.read(bias, {filters});
  const at::Tensor output = operands.make({batch, height, width, filters});
  const Tiling tiling = Tiling::of(batch * height, width, filters, operands.pack());
  operands.launch(Interleave{{tiling}, height, parities, shift, output.mutable_data_ptr()});
  return channels_to_front(output);
}

at::Tensor add_biases(const at::Tensor& input, const MaybeTensor& bias,
                      const MaybeTensor& sample_bias, const MaybeTensor& residual) {
  if (!bias && !sample_bias && !residual) return input;
  const at::Tensor pixels = channels_to_back(input);
  const int64_t batch = input.size(0);
  const int64_t channels = input.size(1);
  Operands operands(input, channels);
  const void* source = operands.read(pixels);
  const Biases biases = operands.read_biases(bias, sample_bias, batch, channels);
  const void* other =
      residual ? operands.read(channels_to_back(*residual), pixels.sizes()) : nullptr;
  const at::Tensor output = operands.make(pixels.sizes());
  const Tiling tiling =
      Tiling::of(batch, input.numel() / batch / channels, channels, operands.pack());
  operands.launch(AddBiases{{tiling}, source, biases, other, output.mutable_data_ptr()});
  return channels_to_front(output);
}

// cuDNN would add the bias in a sweep of its own anyway, so that sweep adds the rest too.
at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight, const MaybeTensor& bias,
                  at::IntArrayRef stride, at::IntArrayRef padding, const MaybeTensor& /*affine*/,
                  bool /*silu*/, at::IntArrayRef upsampled, const MaybeTensor& sample_bias,
                  const MaybeTensor& residual) {
  if (!upsampled.empty())
    return add_biases(upsample_convolve(input, weight, bias), {}, sample_bias, residual);
  if (weight.size(2) * weight.size(3) == 1 && stride.equals({1, 1}) && padding.equals({0, 0, 0, 0}))
    return add_biases(mix_channels(input, weight, bias), {}, sample_bias, residual);
  return add_biases(convolve(input, weight, stride, {padding[0], padding[2]}), bias, sample_bias,
                    residual);
}

bool supports_conv2d(const ir::Program& program, const ir::Node& conv) {
  // With fewer, moving the larger filters would take longer than the products that are saved.
  constexpr int64_t kLeastPixels = 256;
  const auto ints = [&](const char* name) { return conv[name].constant.toDimVector(); };
  const at::DimVector padding = ints("padding");
  if (!conv["affine"].is_none() || padding[0] != padding[1] || padding[2] != padding[3])
    return false;
  if (ints("upsampled").empty()) return true;
  // Only to 2n, where the padding needs no care. See filters.h.
  const auto& small = program[conv["input"]].sizes;
  const auto& weight = program[conv["weight"]].sizes;
  return ints("upsampled") == at::DimVector{2 * small[2], 2 * small[3]} && weight[2] == 3 &&
         weight[3] == 3 && ints("stride") == at::DimVector{1, 1} &&
         padding == at::DimVector{1, 1, 1, 1} && small[0] * small[2] * small[3] >= kLeastPixels;
}

// Around a 3D convolution, which stays as it is, channels-last would cost two transpositions.
bool supports_group_norm(const ir::Program& program, const ir::Node& norm) {
  return program[norm["input"]].rank() <= 4;
}

at::Tensor group_norm(const at::Tensor& input, int64_t groups, const MaybeTensor& weight,
                      const MaybeTensor& shift, double eps, bool silu, const MaybeTensor& bias,
                      const MaybeTensor& sample_bias) {
  const at::Tensor pixels = channels_to_back(input);
  const int64_t batch = input.size(0);
  const int64_t channels = input.size(1);
  Operands operands(input, channels);
  TORCH_CHECK(groups > 0 && channels % groups == 0, "polytrace: ", channels,
              " channels do not divide into ", groups, " groups");
  const int64_t rows = input.numel() / batch / channels;
  const void* source = operands.read(pixels);
  const Biases biases = operands.read_biases(bias, sample_bias, batch, channels);
  const void* scales = operands.read(weight, {channels});
  const void* shifts = operands.read(shift, {channels});

  // Fewer and longer chunks, since a single block joins all those of a group.
  const Tiling coarse = Tiling::of(batch, rows, channels, operands.pack(), 512, 8);
  const at::Tensor moments = operands.make({batch, coarse.chunks, 2, channels}, at::kFloat);
  const at::Tensor affine = operands.make({batch, 2, channels}, at::kFloat);
  const at::Tensor output = operands.make(pixels.sizes());
  operands.launch(ChannelMoments{coarse, source, moments.mutable_data_ptr<float>()});
  operands.launch(GroupAffine{coarse, groups, moments.const_data_ptr<float>(), biases, scales,
                              shifts, static_cast<float>(eps), affine.mutable_data_ptr<float>()});
  const Tiling fine = Tiling::of(batch, rows, channels, operands.pack());
  operands.launch(
      ApplyAffine{{fine}, source, affine.const_data_ptr<float>(), silu, output.mutable_data_ptr()});
  return channels_to_front(output);
}

// Returns `input + residual`, or nothing without a residual, and then the norm.
std::tuple<at::Tensor, at::Tensor> add_layer_norm(const at::Tensor& input,
                                                  const MaybeTensor& residual,
                                                  const MaybeTensor& weight,
                                                  const MaybeTensor& shift, double eps) {
  const int64_t width = input.size(-1);
  Operands operands(input, width);
  const void* source = operands.read(input);
  const void* other = operands.read(residual, input.sizes());
  const void* scales = operands.read(weight, {width});
  const void* shifts = operands.read(shift, {width});
  const at::Tensor sum = other != nullptr ? operands.make(input.sizes()) : at::Tensor();
  const at::Tensor output = operands.make(input.sizes());
  const RowTiling tiling{input.numel() / width, width, operands.pack()};
  operands.launch(LayerNorm{tiling, source, other, scales, shifts, static_cast<float>(eps),
                            sum.defined() ? sum.mutable_data_ptr() : nullptr,
                            output.mutable_data_ptr()});
  return {sum, output};
}

at::Tensor layer_norm(const at::Tensor& input, const MaybeTensor& weight, const MaybeTensor& shift,
                      double eps) {
  return std::get<1>(add_layer_norm(input, {}, weight, shift, eps));
}

at::Tensor geglu(const at::Tensor& input) {
  TORCH_CHECK(input.size(-1) % 2 == 0, "polytrace: cannot halve the rows of ", input.sizes());
  at::DimVector sizes(input.sizes());
  const int64_t width = sizes.back() /= 2;
  Operands operands(input, width);
  const void* source = operands.read(input);
  at::Tensor output = operands.make(sizes);
  const Tiling tiling = Tiling::of(1, output.numel() / width, width, operands.pack());
  operands.launch(Geglu{{tiling}, source, output.mutable_data_ptr()});
  return output;
}

// Any other is cuBLAS's as it stands.
bool supports_linear(const ir::Program& /*program*/, const ir::Node& layer) {
  return layer["int8"].is(1) && layer["scales"].is_none() &&
         layer["epilogue"].constant.toStringRef().empty();
}

}  // namespace

const ops::Backend& backend() {
  using ops::kernel;
  // Never destroyed, since plans that hold its kernels may outlive any static object.
  static const auto* const instance = new ops::Backend(
      "cuda", /*mixes_types=*/false, /*rows_to_repay_joining=*/2,
      {kernel("polytrace::add_layer_norm", &add_layer_norm),
       kernel("polytrace::conv2d", &conv2d, supports_conv2d),
       kernel("polytrace::fp8_linear", &fp8_linear), kernel("polytrace::geglu", &geglu),
       kernel("polytrace::group_norm", &group_norm, supports_group_norm),
       kernel("polytrace::layer_norm", &layer_norm),
       kernel("polytrace::linear", &int8_linear, supports_linear),
       kernel("polytrace::pointwise", &pointwise), kernel("polytrace::rms_norm", &rms_norm),
       kernel("polytrace::rotary", &rotary)});
  return *instance;
}

}  // namespace polytrace::cuda
