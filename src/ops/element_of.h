#pragma once

#include <c10/core/ScalarType.h>

#include <optional>

#include "ops/element.h"

namespace polytrace::ops {

constexpr std::optional<Element> element_of(c10::ScalarType dtype) {
  switch (dtype) {
    case c10::kFloat:
      return Element::kFloat32;
    case c10::kBFloat16:
      return Element::kBFloat16;
    case c10::kHalf:
      return Element::kFloat16;
    case c10::kFloat8_e4m3fn:
      return Element::kFloat8;
    case c10::kChar:
      return Element::kInt8;
    case c10::kInt:
      return Element::kInt32;
    case c10::kBool:
      return Element::kBool;
    default:
      return std::nullopt;
  }
}

// Whether kernels compute results of this type.
constexpr bool is_computed(c10::ScalarType dtype) {
  return dtype == c10::kFloat || dtype == c10::kBFloat16 || dtype == c10::kHalf;
}

}  // namespace polytrace::ops
