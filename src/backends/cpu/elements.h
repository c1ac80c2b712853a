// Pointers that know their elements' type at run time, so that one kernel serves all types.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <cstddef>
#include <type_traits>

#include "ops/element.h"

namespace polytrace::cpu {

using ops::Element;

template <class Byte>
struct Elements {
  template <class T>
  using Pointer = std::conditional_t<std::is_const_v<Byte>, const T, T>*;

  Elements() = default;
  Elements(Pointer<void> data, Element type = Element::kFloat32)
      : bytes(static_cast<Byte*>(data)), type(type) {}

  explicit operator bool() const { return bytes != nullptr; }
  Elements operator+(int64_t count) const { return {bytes + count * size_of(type), type}; }
  [[nodiscard]] bool is_float() const { return type == Element::kFloat32; }
  template <class T>
  [[nodiscard]] Pointer<T> as() const {
    return reinterpret_cast<Pointer<T>>(bytes);
  }

  Byte* bytes = nullptr;
  Element type = Element::kFloat32;
};

using Source = Elements<const std::byte>;
using Target = Elements<std::byte>;

// On the calling thread.
void to_floats(Source from, int64_t count, float* to);

// Whether the sum of the elements is, which none but huge ones make a difference to.
bool is_finite(Source values, int64_t count);

}  // namespace polytrace::cpu
