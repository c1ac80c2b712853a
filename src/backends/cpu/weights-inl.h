// How linear layers read their weights, which may be quantized.
#if defined(POLYTRACE_WEIGHTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef POLYTRACE_WEIGHTS_INL_H
#undef POLYTRACE_WEIGHTS_INL_H
#else
#define POLYTRACE_WEIGHTS_INL_H
#endif

#include "backends/cpu/elements-inl.h"
#include "backends/cpu/linear.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {

// Where the element at `index` of the whole matrix lies.
inline Source locate(const Weights& weights, int64_t index) {
  return weights.codes + (index / weights.block * weights.block_stride + index % weights.block);
}

template <class T>
HWY_INLINE Vector splat_scale(T scale) {
  if constexpr (Short<T>) {
    return from_bits<T>(hn::Set(Shorts(), scale.x));
  } else {
    return splat(scale);
  }
}

// Calls `visit(codes, scale, offset, count)` for the part of each block that lies in `elements`.
template <class T>
HWY_INLINE void for_each_block(const Weights weights, Range elements, const auto& visit) {
  int64_t block = elements.first / weights.block;
  int64_t skipped = elements.first % weights.block;
  for (int64_t done = 0; done < elements.count; ++block, skipped = 0) {
    const int64_t count = std::min(weights.block - skipped, elements.count - done);
    visit(block * weights.block_stride + skipped,
          splat_scale(weights.scales.as<T>()[block * weights.scale_stride]), done, count);
    done += count;
  }
}

HWY_INLINE Vector load_codes(const int8_t* from) {
  const auto codes = hn::LoadU(hn::Rebind<int8_t, Floats>(), from);
  return hn::ConvertTo(Floats(), hn::PromoteTo(Signed(), codes));
}

// Whole vectors of int8, the usual kind, in one sweep.
template <class Out>
void read_int8(const Weights& weights, Range elements, Out* to) {
  if (weights.scales) {
    return with_type(weights.scales, [&]<class T>(const T* /*scales*/) POLYTRACE_INLINE {
      const auto* const codes = weights.codes.as<int8_t>();
      const auto read = [=](int64_t from, Vector scale, int64_t at,
                            int64_t count) POLYTRACE_INLINE {
        for (int64_t i = 0; i < count; i += kLanes) {
          const Vector value = load_codes(codes + from + i) * scale;
          store(std::is_same_v<T, Out> ? value : round_to<T>(value), to + at + i);
        }
      };
      for_each_block<T>(weights, elements, read);
    });
  }
  const auto* const codes = locate(weights, elements.first).as<int8_t>();
  for (int64_t i = 0; i < elements.count; i += kLanes) {
    if constexpr (Short<Out>) {  // which holds them without rounding
      const auto upper = hn::ShiftRight<16>(hn::BitCast(Unsigned(), load_codes(codes + i)));
      hn::StoreU(hn::DemoteTo(Shorts(), hn::BitCast(Signed(), upper)), Shorts(),
                 reinterpret_cast<uint16_t*>(to + i));
    } else {
      store(load_codes(codes + i), to + i);
    }
  }
}

// Some elements of one row, counted through the whole matrix, as float32 or bfloat16. `to` has room
// for them as the former.
template <class Out>
void read_weights(const Weights& weights, Range elements, Out* to) {
  if (weights.codes.type == Element::kInt8 &&
      (weights.block | elements.first | elements.count) % kLanes == 0)
    return read_int8(weights, elements, to);
  auto* const wide = reinterpret_cast<float*>(to);
  if (!weights.scales) {
    widen(locate(weights, elements.first), elements.count, wide);
  } else {
    with_type(weights.scales, [&]<class T>(const T* /*scales*/) POLYTRACE_INLINE {
      const auto read = [&](int64_t from, Vector scale, int64_t at,
                            int64_t count) POLYTRACE_INLINE {
        widen(weights.codes + from, count, wide + at);
        for_each_vector(count, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
          store(round_to<T>(load(wide + at + i, lanes) * scale), wide + at + i, lanes);
        });
      };
      for_each_block<T>(weights, elements, read);
    });
  }
  if constexpr (Short<Out>) narrow(wide, elements.count, {wide, Element::kBFloat16});
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
