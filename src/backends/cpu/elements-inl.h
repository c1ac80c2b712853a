// Loads that widen to floats, and stores that round to the nearest.
#if defined(POLYTRACE_ELEMENTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef POLYTRACE_ELEMENTS_INL_H
#undef POLYTRACE_ELEMENTS_INL_H
#else
#define POLYTRACE_ELEMENTS_INL_H
#endif

#include <cstring>

#include "backends/cpu/elements.h"
#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {

using Unsigned = hn::RebindToUnsigned<Floats>;
using Signed = hn::RebindToSigned<Floats>;
using Shorts = hn::Rebind<uint16_t, Floats>;

template <class T>
concept Short = sizeof(T) == 2;

// Elsewhere Highway's conversions of float16 cut digits off, and know no infinity.
#undef POLYTRACE_HAS_F16C
#define POLYTRACE_HAS_F16C (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2)

template <Short T>
HWY_INLINE Vector from_bits(hn::Vec<Shorts> bits) {
  if constexpr (std::is_same_v<T, c10::BFloat16>) {
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Unsigned(), bits)));
  } else {
#if POLYTRACE_HAS_F16C
    return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
#else
    uint16_t narrow[kLanes];
    float wide[kLanes];
    hn::StoreU(bits, Shorts(), narrow);
    for (int64_t i = 0; i < kLanes; ++i) wide[i] = T(narrow[i], T::from_bits());
    return load(wide);
#endif
  }
}

// The nearest bfloat16 is in each lane's upper half.
HWY_INLINE hn::Vec<Unsigned> round_upper_half(Vector values) {
  const Unsigned tag;
  const auto bits = hn::BitCast(tag, values);
  const auto rounded = bits + hn::Set(tag, 0x7fff) + (hn::ShiftRight<16>(bits) & hn::Set(tag, 1));
  return hn::IfThenElse(hn::RebindMask(tag, hn::IsNaN(values)), hn::Set(tag, 0x7fc00000), rounded);
}

template <Short T>
HWY_INLINE hn::Vec<Shorts> to_bits(Vector values) {
  if constexpr (std::is_same_v<T, c10::BFloat16>) {
    return hn::DemoteTo(Shorts(),
                        hn::BitCast(Signed(), hn::ShiftRight<16>(round_upper_half(values))));
  } else {
#if POLYTRACE_HAS_F16C
    return hn::BitCast(Shorts(), hn::DemoteTo(hn::Rebind<hwy::float16_t, Floats>(), values));
#else
    float wide[kLanes];
    uint16_t narrow[kLanes];
    store(values, wide);
    for (int64_t i = 0; i < kLanes; ++i) narrow[i] = T(wide[i]).x;
    return hn::LoadU(Shorts(), narrow);
#endif
  }
}

// The nearest values that a T can hold.
template <class T>
HWY_INLINE Vector round_to(Vector values) {
  if constexpr (std::is_same_v<T, c10::BFloat16>) {
    return hn::BitCast(Floats(), round_upper_half(values) & hn::Set(Unsigned(), 0xffff0000));
  } else if constexpr (Short<T>) {
    return from_bits<T>(to_bits<T>(values));
  } else {
    return values;
  }
}

template <Short T>
HWY_INLINE Vector load(const T* from, int64_t count = kLanes) {
  if (HWY_LIKELY(count >= kLanes))
    return from_bits<T>(hn::LoadU(Shorts(), reinterpret_cast<const uint16_t*>(from)));
  uint16_t lanes[kLanes] = {};
  for (int64_t i = 0; i < kLanes && i < count; ++i) lanes[i] = from[i].x;
  return from_bits<T>(hn::LoadU(Shorts(), lanes));
}

template <Short T>
HWY_INLINE void store(Vector values, T* to, int64_t count = kLanes) {
  if (HWY_LIKELY(count >= kLanes))
    return hn::StoreU(to_bits<T>(values), Shorts(), reinterpret_cast<uint16_t*>(to));
  uint16_t lanes[kLanes];
  hn::StoreU(to_bits<T>(values), Shorts(), lanes);
  for (int64_t i = 0; i < kLanes && i < count; ++i) to[i].x = lanes[i];
}

// Calls `use` with a plain pointer to floats of 32 or 16 bits.
template <class Byte>
HWY_INLINE void with_type(Elements<Byte> elements, const auto& use) {
  if (elements.is_float()) return use(elements.template as<float>());
  if (elements.type == Element::kBFloat16) return use(elements.template as<c10::BFloat16>());
  use(elements.template as<c10::Half>());
}

// True becomes zero and false minus infinity, as in attention's masks.
void widen(Source from, int64_t count, float* to);
// `to` may start where `from` does.
void narrow(const float* from, int64_t count, Target to);

// The elements as floats: where they lie, or else in `spare`.
HWY_INLINE const float* floats_of(Source from, int64_t count, float* spare) {
  if (from.is_float()) return from.as<float>();
  widen(from, count, spare);
  return spare;
}

#if HWY_TARGET != HWY_SCALAR
// Four elements from each of the rows 0, 4, 8..., side by side.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_every_fourth_row(Tag tag, const hn::TFromD<Tag>* from,
                                              int64_t stride) {
  constexpr int64_t kRows = hn::MaxLanes(Tag());
  if constexpr (kRows == 4) {
    return hn::LoadU(tag, from);
  } else {
    const hn::Half<Tag> half;
    return hn::Combine(tag, load_every_fourth_row(half, from + kRows / 2 * stride, stride),
                       load_every_fourth_row(half, from, stride));
  }
}

template <class T>
HWY_INLINE Vector load_every_fourth_row(const T* from, int64_t stride) {
  if constexpr (Short<T>) {
    return from_bits<T>(
        load_every_fourth_row(Shorts(), reinterpret_cast<const uint16_t*>(from), stride));
  } else {
    return load_every_fourth_row(Floats(), from, stride);
  }
}
#endif

// Calls `take(vector)` with each column, in order, of a matrix of at most `kLanes` rows. The lanes
// of missing rows are zero.
template <class T, class Take>
HWY_INLINE void for_each_column(const T* from, int64_t stride, int64_t rows, int64_t columns,
                                const Take& take) {
  int64_t column = 0;
#if HWY_TARGET != HWY_SCALAR
  const Floats tag;
  for (; rows >= kLanes && column + 4 <= columns; column += 4) {
    // A 4x4 transposition within each 128-bit block.
    const Vector row0 = load_every_fourth_row(from + column, stride);
    const Vector row1 = load_every_fourth_row(from + column + stride, stride);
    const Vector row2 = load_every_fourth_row(from + column + 2 * stride, stride);
    const Vector row3 = load_every_fourth_row(from + column + 3 * stride, stride);
    const Vector even_left = hn::InterleaveLower(tag, row0, row2);
    const Vector odd_left = hn::InterleaveLower(tag, row1, row3);
    const Vector even_right = hn::InterleaveUpper(tag, row0, row2);
    const Vector odd_right = hn::InterleaveUpper(tag, row1, row3);
    take(hn::InterleaveLower(tag, even_left, odd_left));
    take(hn::InterleaveUpper(tag, even_left, odd_left));
    take(hn::InterleaveLower(tag, even_right, odd_right));
    take(hn::InterleaveUpper(tag, even_right, odd_right));
  }
#endif
  for (; column < columns; ++column) {
    float lanes[kLanes] = {};
    for (int64_t row = 0; row < std::min(rows, kLanes); ++row) {
      lanes[row] = from[row * stride + column];
    }
    take(load(lanes));
  }
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
