#include "backends/cpu/elements.h"

#include <atomic>
#include <cmath>
#include <limits>

#include "backends/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/elements.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/elements-inl.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {
namespace {

// `convert` takes the elements sign-extended to 32 bits.
template <class Integer>
HWY_INLINE void widen_integers(const Integer* from, int64_t count, float* to, const auto& convert) {
  const hn::Rebind<Integer, Floats> tag;
  for_each_vector(count, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
    Integer padded[kLanes] = {};
    if (lanes < kLanes) std::copy_n(from + i, lanes, padded);
    const auto narrow = hn::LoadU(tag, lanes < kLanes ? padded : from + i);
    if constexpr (sizeof(Integer) == 4) {
      store(convert(narrow), to + i, lanes);
    } else {
      store(convert(hn::PromoteTo(Signed(), narrow)), to + i, lanes);
    }
  });
}

// float8_e4m3fn is the start of a float16 that is 256 times smaller, and has no infinity.
HWY_INLINE Vector from_float8(hn::Vec<Signed> bytes) {
  const Signed tag;
  const auto magnitude = bytes & hn::Set(tag, 0x7f);
  const Vector value =
      from_bits<c10::Half>(
          hn::DemoteTo(Shorts(), hn::ShiftLeft<7>(magnitude) | (bytes & hn::Set(tag, 0x8000)))) *
      splat(256);
  return hn::IfThenElse(hn::RebindMask(Floats(), magnitude == hn::Set(tag, 0x7f)),
                        splat(std::numeric_limits<float>::quiet_NaN()), value);
}

}  // namespace

void widen(Source from, int64_t count, float* to) {
  const auto whole = [](hn::Vec<Signed> x) POLYTRACE_INLINE { return hn::ConvertTo(Floats(), x); };
  switch (from.type) {
    case Element::kInt8:
      return widen_integers(from.as<int8_t>(), count, to, whole);
    case Element::kInt32:
      return widen_integers(from.as<int32_t>(), count, to, whole);
    case Element::kFloat8:
      return widen_integers(from.as<int8_t>(), count, to, from_float8);
    case Element::kBool:
      return widen_integers(from.as<int8_t>(), count, to, [&](hn::Vec<Signed> x) POLYTRACE_INLINE {
        return hn::IfThenElseZero(whole(x) == splat(0),
                                  splat(-std::numeric_limits<float>::infinity()));
      });
    default:
      with_type(from, [=](const auto* values) POLYTRACE_INLINE {
        for_each_vector(count, [=](int64_t i, int64_t lanes) POLYTRACE_INLINE {
          store(load(values + i, lanes), to + i, lanes);
        });
      });
  }
}

void narrow(const float* from, int64_t count, Target to) {
  with_type(to, [=](auto* values) POLYTRACE_INLINE {
    for_each_vector(count, [=](int64_t i, int64_t lanes) POLYTRACE_INLINE {
      store(load(from + i, lanes), values + i, lanes);
    });
  });
}

float add_up(Source from, int64_t count) {
  Vector sum = splat(0);
  with_type(from, [&](const auto* values) POLYTRACE_INLINE {
    for_each_vector(
        count, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE { sum += load(values + i, lanes); });
  });
  return sum_of(sum);
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace polytrace::cpu {

HWY_EXPORT(add_up);
HWY_EXPORT(widen);

void to_floats(Source from, int64_t count, float* to) {
  HWY_DYNAMIC_DISPATCH(widen)(from, count, to);
}

bool is_finite(Source values, int64_t count) {
  constexpr int64_t kPiece = 1 << 14;
  std::atomic<bool> finite = true;
  for_each_row(divide_up(count, kPiece), kPiece / 2.0, [&](int64_t index) {
    const Range piece = Range{0, count}.piece(index * kPiece, kPiece);
    if (!std::isfinite(HWY_DYNAMIC_DISPATCH(add_up)(values + piece.first, piece.count)))
      finite = false;
  });
  return finite;
}

}  // namespace polytrace::cpu
#endif
