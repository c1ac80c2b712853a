#pragma once

#include <algorithm>
#include <cstdint>

namespace polytrace::cpu {

inline constexpr int64_t kLineBytes = 64;  // in one cache line
inline constexpr int64_t kLineFloats = kLineBytes / sizeof(float);

constexpr int64_t divide_up(int64_t count, int64_t divisor) {
  return (count + divisor - 1) / divisor;
}

constexpr int64_t round_up(int64_t count, int64_t multiple) {
  return divide_up(count, multiple) * multiple;
}

// The size, a multiple of `multiple`, that cuts `count` into even pieces of about `limit` at most.
constexpr int64_t even_piece(int64_t count, int64_t limit, int64_t multiple) {
  return std::min(count, round_up(divide_up(count, divide_up(count, limit)), multiple));
}

// At least `floats`, in an odd number of cache lines, so that rows spread over the cache's sets.
constexpr int64_t spread_stride(int64_t floats) {
  return (divide_up(floats, kLineFloats) | 1) * kLineFloats;
}

struct Range {
  int64_t first = 0;
  int64_t count = 0;

  [[nodiscard]] constexpr int64_t end() const { return first + count; }

  // The at most `limit` indices from `from` on.
  [[nodiscard]] constexpr Range piece(int64_t from, int64_t limit) const {
    return {from, std::clamp<int64_t>(end() - from, 0, limit)};
  }

  // One of `parts` nearly equal parts, cut at multiples of `multiple`.
  [[nodiscard]] constexpr Range part(int64_t index, int64_t parts, int64_t multiple = 1) const {
    const int64_t units = divide_up(count, multiple);
    const int64_t from = units * index / parts * multiple;
    return piece(first + from, units * (index + 1) / parts * multiple - from);
  }
};

}  // namespace polytrace::cpu
