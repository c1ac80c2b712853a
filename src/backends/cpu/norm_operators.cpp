#include "backends/cpu/normalization.h"
#include "backends/cpu/operands.h"
#include "backends/cpu/operators.h"
#include "backends/cpu/pointwise.h"

namespace polytrace::cpu::operators {
namespace {

std::tuple<at::Tensor, at::Tensor> normalize_rows(const at::Tensor& input,
                                                  const OptionalTensor& residual,
                                                  const OptionalTensor& weight,
                                                  const OptionalTensor& bias, double eps,
                                                  Spread spread, at::ScalarType dtype) {
  check_operand(input, "input", 1);
  const int64_t width = input.size(-1);
  const Dense values(input, last(input));
  const Dense residuals(residual, "residual", input.sizes(), last(input), dtype);
  const Dense scale(weight, "weight", {width}, 0);
  const Dense shift(bias, "bias", {width}, 0);
  at::Tensor sum = residual ? dense_empty(input.sizes(), last(input), dtype) : at::Tensor();
  at::Tensor output = dense_empty(input.sizes(), last(input), dtype);
  cpu::layer_norm({.rows = input.numel() / width,
                   .width = width,
                   .input = values.data(),
                   .residual = residuals.data(),
                   .parameters = {scale.floats(), shift.floats(), eps},
                   .sum = residual ? target_of(sum) : Target(),
                   .output = target_of(output),
                   .spread = spread});
  return {sum, output};
}

}  // namespace

at::Tensor group_norm_affine(const at::Tensor& input, int64_t groups, const OptionalTensor& weight,
                             const OptionalTensor& bias, double eps,
                             std::optional<at::ScalarType> /*float32*/) {
  check_operand(input, "input", 2);
  const int64_t batch = input.size(0);
  const int64_t channels = input.size(kChannels);
  TORCH_CHECK(groups > 0 && channels % groups == 0, "polytrace: ", channels,
              " channels do not divide into ", groups, " groups");
  const bool channels_last = is_dense(input, kChannels) || !is_dense(input, last(input));
  const Dense values(input, channels_last ? kChannels : last(input));
  const Dense scale(weight, "weight", {channels}, 0);
  const Dense shift(bias, "bias", {channels}, 0);
  at::Tensor affine = dense_empty({batch, 2, channels}, 2, at::kFloat);
  cpu::group_norm_affine({.batch = batch,
                          .channels = channels,
                          .pixels = input.numel() / batch / channels,
                          .groups = groups,
                          .channels_last = channels_last,
                          .input = values.data(),
                          .parameters = {scale.floats(), shift.floats(), eps}},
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
  at::Tensor output = dense_empty(input.sizes(), kChannels, input.scalar_type());
  cpu::apply_affine({values.data(), batch, input.numel() / batch / channels, channels},
                    map.floats(), silu, target_of(output));
  return output;
}

std::tuple<at::Tensor, at::Tensor> add_layer_norm(const at::Tensor& input,
                                                  const at::Tensor& residual,
                                                  const OptionalTensor& weight,
                                                  const OptionalTensor& bias, double eps) {
  return normalize_rows(input, residual, weight, bias, eps, Spread::Deviation, input.scalar_type());
}

at::Tensor layer_norm(const at::Tensor& input, const OptionalTensor& weight,
                      const OptionalTensor& bias, double eps) {
  return std::get<1>(
      normalize_rows(input, {}, weight, bias, eps, Spread::Deviation, input.scalar_type()));
}

at::Tensor rms_norm(const at::Tensor& input, const OptionalTensor& weight, double eps,
                    std::optional<at::ScalarType> dtype) {
  return std::get<1>(normalize_rows(input, {}, weight, {}, eps, Spread::RootMeanSquare,
                                    dtype.value_or(input.scalar_type())));
}

at::Tensor normalize(const at::Tensor& input, int64_t dim, double least_length, double length,
                     const OptionalTensor& weight, bool silu, std::optional<at::ScalarType> dtype) {
  check_operand(input, "input", 1);
  dim = c10::maybe_wrap_dim(dim, input.dim());
  const int64_t width = input.size(dim);
  const Dense values(input, dim);
  const OptionalTensor row = weight ? weight->flatten() : weight;  // `scale` may point into it
  const Dense scale(row, "weight", {width}, 0);
  at::Tensor output = dense_empty(input.sizes(), dim, dtype.value_or(input.scalar_type()));
  cpu::layer_norm({.rows = input.numel() / width,
                   .width = width,
                   .input = values.data(),
                   .parameters = {scale.floats(), nullptr, least_length},
                   .output = target_of(output),
                   .spread = Spread::Length,
                   .factor = static_cast<float>(length),
                   .silu = silu});
  return output;
}

}  // namespace polytrace::cpu::operators
