#include "checkpoint/conversion.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/where.h>

#include <limits>

namespace polytrace::checkpoint {
namespace {

// Wider floats overflow to infinity. Those of one byte may stop at their largest value instead.
double saturation_limit(c10::ScalarType type) {
  if (c10::elementSize(type) > 1) return std::numeric_limits<double>::infinity();
  const at::Tensor all = at::arange(256, at::kLong).to(at::kByte).view(type).to(at::kDouble);
  const at::Tensor top = std::get<0>(all.masked_select(all.isfinite()).topk(2));
  const auto largest = top[0].item<double>();
  return largest + (largest - top[1].item<double>()) / 2;
}

std::optional<std::string> float_lost(const at::Tensor& values, c10::ScalarType type) {
  at::Tensor given = values.scalar_type() == at::kDouble ? values : values.to(at::kFloat);
  // Rounding keeps the order, so finite extremes speak for all that lies between them.
  const auto [least, most] = given.aminmax();
  if (const at::Tensor extremes = at::stack({least, most});
      extremes.isfinite().all().item<bool>()) {
    given = extremes;
  }
  const at::Tensor held = given.to(type).to(given.scalar_type());
  const at::Tensor rounded =
      held.isfinite() & (given.abs() <= saturation_limit(type)) & (held * given >= 0);
  const at::Tensor same = (held == given) | (held.isnan() & given.isnan());
  const at::Tensor lost = given.masked_select(~at::where(given.isfinite(), rounded, same));
  if (lost.numel() == 0) return std::nullopt;
  return c10::str(lost[0].item<double>());
}

std::optional<std::string> integer_lost(const at::Tensor& values, c10::ScalarType type) {
  const bool from_unsigned = values.scalar_type() == at::kUInt64;
  const at::Tensor given = values.to(at::kLong);
  at::Tensor differs = given.to(type).to(at::kLong) != given;
  // The top bit survives the round trip, and means something else on the other side.
  if (from_unsigned || type == at::kUInt64) differs = differs | (given < 0);
  const at::Tensor lost = given.masked_select(differs);
  if (lost.numel() == 0) return std::nullopt;
  const auto value = lost[0].item<int64_t>();
  return from_unsigned ? std::to_string(static_cast<uint64_t>(value)) : std::to_string(value);
}

}  // namespace

bool is_convertible(c10::ScalarType from, c10::ScalarType to) {
  if (c10::isComplexType(from)) return c10::isComplexType(to);
  if (c10::isFloatingType(from)) return c10::isFloatingType(to) || c10::isComplexType(to);
  return c10::isIntegralType(to, /*includeBool=*/true);
}

std::optional<std::string> value_lost(const at::Tensor& values, c10::ScalarType type) {
  if (values.scalar_type() == type || values.numel() == 0) return std::nullopt;
  if (c10::isIntegralType(type, /*includeBool=*/true)) return integer_lost(values, type);
  return float_lost(values.is_complex() ? at::view_as_real(values) : values,
                    c10::toRealValueType(type));
}

}  // namespace polytrace::checkpoint
