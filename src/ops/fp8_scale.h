// A row's scale is its largest magnitude, or else kLeastMagnitude, times kScalePerMagnitude.
#pragma once

namespace polytrace::ops {

inline constexpr float kScalePerMagnitude = 1.0F / 448;  // 448 is the largest float8_e4m3fn
inline constexpr float kLeastMagnitude = 1e-30F;

}  // namespace polytrace::ops
