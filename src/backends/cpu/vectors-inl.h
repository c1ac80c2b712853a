// Vectors of floats. Like every *-inl.h, this is compiled once for each of Highway's targets.
#if defined(POLYTRACE_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef POLYTRACE_VECTORS_INL_H
#undef POLYTRACE_VECTORS_INL_H
#else
#define POLYTRACE_VECTORS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>

#include "backends/cpu/integers.h"

// Follows the parameters of a lambda that is the body of a vector loop.
#undef POLYTRACE_INLINE
#define POLYTRACE_INLINE HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
inline constexpr int64_t kLanes = hn::MaxLanes(Floats());

HWY_INLINE Vector splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vector load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void store(Vector values, float* to) { hn::StoreU(values, Floats(), to); }
HWY_INLINE float sum_of(Vector values) { return hn::GetLane(hn::SumOfLanes(Floats(), values)); }

// Hides how a pointer was derived. GCC would otherwise compute every offset of an unrolled loop
// beforehand, and keep them on the stack.
template <class T>
HWY_INLINE T* opaque(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Reads at most `count` floats; the other lanes are zero.
HWY_INLINE Vector load(const float* from, int64_t count) {
  if (HWY_LIKELY(count >= kLanes)) return load(from);
#if HWY_MEM_OPS_MIGHT_FAULT
  float lanes[kLanes] = {};
  for (int64_t i = 0; i < kLanes && i < count; ++i) lanes[i] = from[i];
  return load(lanes);
#else
  return hn::MaskedLoad(hn::FirstN(Floats(), count), Floats(), from);
#endif
}

// Writes at most `count` floats.
HWY_INLINE void store(Vector values, float* to, int64_t count) {
  if (HWY_LIKELY(count >= kLanes)) return store(values, to);
#if HWY_MEM_OPS_MIGHT_FAULT
  float lanes[kLanes];
  store(values, lanes);
  for (int64_t i = 0; i < kLanes && i < count; ++i) to[i] = lanes[i];
#else
  hn::BlendedStore(values, hn::FirstN(Floats(), count), Floats(), to);
#endif
}

// Calls `visit(index, lanes)` along `count` floats. `lanes` is a constant except at the end, so
// the main loop has no branch for partial vectors.
template <class Visit>
HWY_INLINE void for_each_vector(int64_t count, const Visit& visit) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) visit(index, kLanes);
  if (index < count) visit(index, count - index);
}

// 2^(x + shift) to a relative 3e-7, for an exponent from -127 to 128.
HWY_INLINE Vector modest_power_of_two(Vector x, float shift = 0) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves the biased exponent in the lowest bits.
  const Vector rounder = splat(0x1.8p23F + 127 + shift);
  const Vector rounded = x + rounder;
  const Vector fraction = x - (rounded - rounder);
  const auto exponent = hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), rounded));
  // A minimax polynomial, in Estrin's order for a short chain of dependent operations.
  const Vector square = fraction * fraction;
  const Vector high = hn::MulAdd(splat(0.00132647272F), fraction, splat(0.00967151281F));
  const Vector middle = hn::MulAdd(splat(0.0555073374F), fraction, splat(0.240222421F));
  const Vector low = hn::MulAdd(splat(0.693146978F), fraction, splat(1));
  const Vector sum = hn::MulAdd(hn::MulAdd(high, square, middle), square, low);
  return sum * hn::BitCast(Floats(), exponent);
}

// It saturates to exactly zero and infinity, and may lose a NaN.
HWY_INLINE Vector power_of_two(Vector x) {
  return modest_power_of_two(hn::Min(hn::Max(x, splat(-127)), splat(128)));
}

inline constexpr float kLog2E = 1.44269504F;

HWY_INLINE Vector silu(Vector x) { return x / (splat(1) + power_of_two(x * splat(-kLog2E))); }

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
