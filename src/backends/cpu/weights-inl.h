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

// Some elements of one row, counted through the whole matrix.
inline void read_weights(const Weights& weights, Range elements, float* to) {
  if (!weights.scales) return widen(locate(weights, elements.first), elements.count, to);
  with_type(weights.scales, [&]<class T>(const T* scales) POLYTRACE_INLINE {
    int64_t block = elements.first / weights.block;
    int64_t skipped = elements.first % weights.block;
    for (int64_t left = elements.count; left > 0; ++block, skipped = 0) {
      const int64_t count = std::min(weights.block - skipped, left);
      const Vector scale = splat(static_cast<float>(scales[block * weights.scale_stride]));
      const Source codes = weights.codes + (block * weights.block_stride + skipped);
      // Blocks are often short, so the usual kind is widened without a call.
      const bool is_usual = codes.type == Element::kInt8 && count % kLanes == 0;
      if (!is_usual) widen(codes, count, to);
      for_each_vector(count, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
        const hn::Rebind<int8_t, Floats> bytes;
        const Vector code =
            is_usual
                ? hn::ConvertTo(Floats(),
                                hn::PromoteTo(Signed(), hn::LoadU(bytes, codes.as<int8_t>() + i)))
                : load(to + i, lanes);
        store(round_to<T>(code * scale), to + i, lanes);
      });
      to += count;
      left -= count;
    }
  });
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
