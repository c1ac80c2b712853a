// The types that kernels read and write. Nothing here needs libtorch.
#pragma once

#include <cstdint>

namespace polytrace::ops {

// Kernels compute in float32. They write the first three, and can read all.
enum class Element : uint8_t { kFloat32, kBFloat16, kFloat16, kFloat8, kInt8, kInt32, kBool };

constexpr int64_t size_of(Element type) {
  if (type == Element::kFloat32 || type == Element::kInt32) return 4;
  return type == Element::kBFloat16 || type == Element::kFloat16 ? 2 : 1;
}

}  // namespace polytrace::ops
