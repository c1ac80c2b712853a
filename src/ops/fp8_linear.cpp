#include "ops/fp8_linear.h"

#include <ATen/ops/_scaled_mm.h>
#include <ATen/ops/ones.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <map>
#include <mutex>

#include "log/log.h"
#include "ops/row_scales.h"

namespace polytrace::ops {
namespace {

std::pair<at::Tensor, at::Tensor> quantize_in_aten(const at::Tensor& matrix) {
  const at::Tensor wide = matrix.contiguous().to(at::kFloat);
  const at::Tensor scales =
      wide.abs().amax(1, /*keepdim=*/true).clamp_min(kLeastMagnitude).mul(kFp8Scale);
  return {wide.div(scales).to(at::kFloat8_e4m3fn), scales};
}

at::Tensor fp8_linear(const at::Tensor& input, const at::Tensor& weight,
                      const std::optional<at::Tensor>& bias, std::optional<at::ScalarType> dtype) {
  return fp8_product(quantize_in_aten, input, weight, bias, dtype.value_or(input.scalar_type()));
}

}  // namespace

at::Tensor fp8_product(Quantize quantize, const at::Tensor& input, const at::Tensor& weight,
                       const std::optional<at::Tensor>& bias, at::ScalarType dtype) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const auto [rows, row_scales] = quantize(input.reshape({-1, input.size(-1)}));
  const auto [filters, filter_scales] = quantize(weight);
  // Products with a scale for each row come in 16 bits only, so float32 gets its bias afterwards.
  const at::ScalarType narrow = dtype == at::kFloat ? at::kBFloat16 : dtype;
  std::optional<at::Tensor> fused;
  if (bias && narrow == dtype) fused = bias->to(dtype).contiguous();

  at::Tensor product;
  if (input.is_cpu()) {
    product = rows.to(at::kFloat).mm(filters.to(at::kFloat).t());
    product.mul_(row_scales).mul_(filter_scales.t());
    product = (fused ? product.add_(*fused) : product).to(narrow);
  } else {
    product = at::_scaled_mm(rows, filters.t(), row_scales, filter_scales.view({1, -1}), fused,
                             /*scale_result=*/{}, narrow);
  }
  product = product.to(dtype);
  if (bias && !fused) product.add_(*bias);
  at::DimVector sizes(input.sizes());
  sizes.back() = weight.size(0);
  return product.view(sizes);
}

// What a GPU can do depends on PyTorch's build and cuBLASLt's release as well, so it is tried.
bool has_fp8_products(c10::Device device, c10::ScalarType dtype) {
  if (dtype != at::kHalf && dtype != at::kBFloat16 && dtype != at::kFloat) return false;
  if (!device.is_cuda()) return device.is_cpu();
  static std::mutex mutex;
  static std::map<std::pair<c10::DeviceIndex, c10::ScalarType>, bool> known;
  const std::scoped_lock lock(mutex);
  const std::pair key(device.index(), dtype);
  if (const auto found = known.find(key); found != known.end()) return found->second;
  try {
    const at::Tensor ones = at::ones({kFp8Multiple, kFp8Multiple}, at::device(device).dtype(dtype));
    fp8_linear(ones, ones, ones[0], dtype);
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error& error) {
    log::warn(c10::str("linear layers on ", device, " keep their precision: ", error.msg()));
    return known[key] = false;
  }
  return known[key] = true;
}

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "fp8_linear(Tensor input, Tensor weight, Tensor? bias=None, ScalarType? dtype=None) -> "
      "Tensor",
      &fp8_linear);
}

}  // namespace polytrace::ops
