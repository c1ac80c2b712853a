// A row's scale in 8 bits is its largest magnitude, or else kLeastMagnitude, times a constant.
#pragma once

#include <cstdint>

namespace polytrace::ops {

inline constexpr float kFp8Scale = 1.0F / 448;  // 448 is the largest float8_e4m3fn
inline constexpr float kInt8Scale = 1.0F / 127;
inline constexpr float kLeastMagnitude = 1e-30F;

// Before an int8 product, each element of a row is mixed with so many, evenly spread over it.
inline constexpr int64_t kRotatedColumns = 64;
inline constexpr int64_t kMostInt8Depth = 1 << 17;  // whose sums fit an int32

}  // namespace polytrace::ops
