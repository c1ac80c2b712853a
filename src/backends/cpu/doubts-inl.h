// Finds the outputs for which Winograd's algorithms cannot stand in for a direct sum.
//
// Their rounding errors are as large as the whole tile's values, and differ from one place in the
// tile to the next. That is harmless unless an output is much smaller than its tile, or eager's is
// exact, or equal to its neighbour's. A doubt too many only costs time.
#if defined(POLYTRACE_DOUBTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef POLYTRACE_DOUBTS_INL_H
#undef POLYTRACE_DOUBTS_INL_H
#else
#define POLYTRACE_DOUBTS_INL_H
#endif

#include <cstdint>
#include <limits>
#include <span>

#include "backends/cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {

// One bit for each pixel of a tile's output, row by row.
using TileMask = uint16_t;

template <int64_t kOutputs>
inline constexpr TileMask kWholeTile = (1 << (kOutputs * kOutputs)) - 1;

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// An input pixel over all its channels.
struct PixelSummary {
  float energy = 0;   // the sum of squares
  bool fine = false;  // whether a value needs its last two bits, which whole numbers leave unused
};

inline PixelSummary joined(PixelSummary a, PixelSummary b) {
  return {a.energy + b.energy, a.fine || b.fine};
}

// Adds some channels of pixels as `read_pixels` wrote them from elements of `type`.
inline void summarize_pixels(Element type, const float* pixel, int64_t stride, int64_t pixels,
                             int64_t channels, PixelSummary* summaries) {
  const Unsigned words;
  const int unused = type == Element::kBFloat16 ? 16 : type == Element::kFloat16 ? 13 : 0;
  const auto fine_bits = hn::Set(words, (4 << unused) - 1);
  for (int64_t x = 0; x < pixels; ++x, pixel += stride) {
    Vector energy = splat(0);
    Vector bits = splat(0);
    for_each_vector(channels, [&](int64_t i, int64_t lanes) POLYTRACE_INLINE {
      Vector value = load(pixel + i);
      if (lanes < kLanes) value = hn::IfThenElseZero(hn::FirstN(Floats(), lanes), value);
      energy = hn::MulAdd(value, value, energy);
      bits = hn::Or(bits, value);
    });
    const auto last_bits = hn::And(hn::BitCast(words, bits), fine_bits);
    summaries[x].energy += sum_of(energy);
    summaries[x].fine |= !hn::AllTrue(words, hn::Eq(last_bits, hn::Zero(words)));
  }
}

// The input pixels under one output.
struct WindowSummary {
  float energy = 0;
  bool fine = false;
  bool flat = false;  // blank pixels count as padding, so a flat region's border is flat too
};

inline WindowSummary summarize_window(const PixelSummary* corner, int64_t stride, int64_t side) {
  WindowSummary window;
  float last = 0;
  bool varies = false;
  for (int64_t y = 0; y < side; ++y) {
    for (const PixelSummary& pixel : std::span(corner + y * stride, side)) {
      if (pixel.energy == 0) continue;
      varies |= pixel.energy != last && last != 0;
      window.flat = pixel.energy == last && !varies;
      window.fine |= pixel.fine;
      window.energy += pixel.energy;
      last = pixel.energy;
    }
  }
  return window;
}

// The outputs whose window is flat or has no fine value, and all of a tile that is uneven or not
// finite. `tile` has `Scheme::kInputs` rows, `stride` apart.
template <class Scheme>
TileMask doubt_windows(const PixelSummary* tile, int64_t stride) {
  // A tile is uneven if a window has an eighth of its amplitude, or one pixel a sixty-fourth.
  constexpr float kDimWindow = 1.0F / (8 * 8);
  constexpr float kDimPixel = 1.0F / (64 * 64);
  // Where pixels are doubled, a window covers two of them each way.
  constexpr bool kDoubled = Scheme::kOutputs > Scheme::kStep;
  constexpr int64_t kSide = kDoubled ? 2 : 3;
  constexpr TileMask kAll = kWholeTile<Scheme::kOutputs>;

  float least = kInfinity;
  float total = 0;
  bool ordinary = true;
  for (int64_t y = 0; y < Scheme::kInputs; ++y) {
    const PixelSummary* row = tile + y * stride;
    float sum = 0;
    for (int64_t x = 0; x < Scheme::kInputs; ++x) {
      sum += row[x].energy;
      least = std::min(least, row[x].energy);
      ordinary &= row[x].fine && (x == 0 || row[x].energy != row[x - 1].energy);
    }
    total += sum;
  }
  const float mean = total / (Scheme::kInputs * Scheme::kInputs);
  if (ordinary && least > kDimWindow * mean) return 0;

  if (!(mean < kInfinity)) return kAll;
  for (int64_t y = 0; y < Scheme::kInputs; ++y) {
    for (const PixelSummary& pixel : std::span(tile + y * stride, Scheme::kInputs)) {
      if (pixel.energy > 0 && pixel.energy < kDimPixel * mean) return kAll;
    }
  }
  const auto start = [](int64_t output) { return kDoubled ? (output + 1) / 2 : output; };
  TileMask doubted = 0;
  for (int64_t i = 0; i < Scheme::kOutputs * Scheme::kOutputs; ++i) {
    const int64_t corner = start(i / Scheme::kOutputs) * stride + start(i % Scheme::kOutputs);
    const WindowSummary window = summarize_window(tile + corner, stride, kSide);
    if (window.energy > 0 && window.energy < kSide * kSide * kDimWindow * mean) return kAll;
    if (window.flat || !window.fine) doubted |= 1 << i;
  }
  return doubted;
}

// The pixels that are dim beside their tile in most of a vector of filters, and the whole tile if
// many are very dim in any one filter. This sees an outlier as the weights do, where a larger
// channel with small weights hides it from `doubt_windows`. Only `rows` x `columns` lie inside the
// image.
template <int64_t kOutputs>
HWY_INLINE TileMask doubt_results(const Vector (&results)[kOutputs][kOutputs], int64_t rows,
                                  int64_t columns, int64_t filters) {
  // So far below the mean that most filters are there by chance in one pixel of 100,000.
  const int64_t times_below = int64_t{1} << std::max<int64_t>(16 / filters, 4);
  Vector total = splat(0);
#pragma GCC unroll 4
  for (const auto& row : results) {
    Vector sum = hn::Abs(row[0]);
#pragma GCC unroll 3
    for (int64_t x = 1; x < kOutputs; ++x) sum += hn::Abs(row[x]);
    total += sum;
  }
  if (!hn::AllTrue(Floats(), total < splat(kInfinity))) {
    return kWholeTile<kOutputs>;
  }
  const Vector limit = total * splat(1 / static_cast<float>(times_below * kOutputs * kOutputs));
  // A row's worth of pixels is this far below the mean by chance in one tile of a million.
  constexpr float kVeryDim = kOutputs > 2 ? 1.0F / 128 : 1.0F / 2048;
  const Vector low_limit = total * splat(kVeryDim / (kOutputs * kOutputs));
  const size_t most_bright = filters < 8 ? 0 : filters / 4;
  const hn::RebindToSigned<Floats> counts;
  auto very_dim = hn::Zero(counts);
  TileMask doubted = 0;
#pragma GCC unroll 16
  for (int64_t i = 0; i < kOutputs * kOutputs; ++i) {
    if (i / kOutputs >= rows || i % kOutputs >= columns) continue;
    const Vector size = hn::Abs(results[i / kOutputs][i % kOutputs]);
    if (HWY_UNLIKELY(hn::CountTrue(Floats(), size > limit) <= most_bright)) doubted |= 1 << i;
    very_dim -= hn::VecFromMask(counts, hn::RebindMask(counts, size < low_limit));
  }
  return hn::AllTrue(counts, very_dim < hn::Set(counts, kOutputs)) ? doubted : kWholeTile<kOutputs>;
}

// Tells a panel's sparse and hand-made filters from learned ones. Those copy, cancel or ignore
// parts of their window exactly, whatever the data, so the summaries of pixels do not speak for
// them.
class FilterSurvey {
 public:
  // One channel's nine taps, `stride` apart, for the vector of filters that starts at `filter`.
  HWY_INLINE void add(const float* taps, int64_t stride, int64_t filter) {
    Vector bits = load(taps);
#pragma GCC unroll 8
    for (int64_t tap = 1; tap < 9; ++tap) bits = hn::Or(bits, load(taps + tap * stride));
    // A kernel is regular if two opposite corners have one magnitude, or either is zero.
    const Vector first = hn::Abs(load(taps));
    const Vector last = hn::Abs(load(taps + 8 * stride));
    const auto regular = hn::Or(first == last, hn::Min(first, last) == splat(0));
    // One channel that is not read at all is enough.
    const Vector score =
        hn::IfThenElse(bits == splat(0), splat(kInfinity), hn::IfThenElseZero(regular, splat(1)));
    store(load(scores_ + filter) + score, scores_ + filter);
  }

  // Weights that were rounded to a few bits have some regular kernels by chance, but not a third.
  [[nodiscard]] bool doubts_any(int64_t filters, int64_t channels) const {
    return 3 * *std::max_element(scores_, scores_ + filters) >= static_cast<float>(channels);
  }

 private:
  float scores_[kPanelWidth] = {};
};

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
