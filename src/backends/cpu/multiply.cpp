#include <array>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/multiply.cpp"
#include <hwy/foreach_target.h>

#include "backends/cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {
namespace {

void store_partial_sums(const Product& product, Range rows, const float* sums) {
  for (int64_t row = rows.first; row < rows.end(); ++row, sums += kPanelWidth) {
    for (int64_t column = 0; column < product.columns; ++column) {
      const int64_t at = row * product.out_stride + column;
      float sum = sums[column];
      if (product.bias != nullptr) sum += product.bias[column];
      if (product.addend != nullptr) sum += product.addend[at];
      product.out[at] = sum;
    }
  }
}

// Every loop over the sums is unrolled, or they would live in memory.
template <int kRows, int kVectors>
HWY_INLINE void store_sums(const Product& product, int64_t first_row,
                           Vector (&sums)[kRows][kVectors]) {
  const bool whole = product.columns == kVectors * kLanes;
  float partial[kRows * kPanelWidth];
  const int64_t stride = whole ? product.out_stride : kPanelWidth;
  float* out = whole ? product.out + first_row * stride : partial;
  const float* bias = whole ? product.bias : nullptr;
  const float* addend = whole ? product.addend : nullptr;
  if (bias != nullptr) {
#pragma GCC unroll 24
    for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] += load(bias + i % kVectors * kLanes);
    }
  }
  if (addend != nullptr) {
    addend += first_row * stride;
#pragma GCC unroll 24
    for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] +=
          load(addend + i / kVectors * stride + i % kVectors * kLanes);
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < int64_t{kRows} * kVectors; ++i) {
    store(sums[i / kVectors][i % kVectors], out + i / kVectors * stride + i % kVectors * kLanes);
  }
  if (!whole) store_partial_sums(product, {first_row, kRows}, partial);
}

// The sums of integers are int32. Only a processor that has the instruction for bfloat16 pairs or
// int8 quads is given them, so the other targets' forms serve the tests.
template <Words kWords>
HWY_INLINE Vector add_product(Vector a, Vector b, Vector sum) {
  if constexpr (kWords == Words::kFloats) {
    return hn::MulAdd(a, b, sum);
  } else if constexpr (kWords == Words::kBFloat16Pairs) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
#else
    const Vector upper = hn::BitCast(Floats(), hn::Set(Unsigned(), 0xffff0000));
    const auto lower = [](Vector x) POLYTRACE_INLINE {
      return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::BitCast(Unsigned(), x)));
    };
    return hn::MulAdd(lower(a), lower(b), hn::MulAdd(hn::And(a, upper), hn::And(b, upper), sum));
#endif
  } else if constexpr (kWords == Words::kInt8Quads) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
    return sum;
#else
    auto total = hn::BitCast(Signed(), sum);
    for (int shift = 0; shift < 32; shift += 8) {
      total += (hn::ShiftRightSame(hn::BitCast(Signed(), a), shift) & hn::Set(Signed(), 0xff)) *
               hn::ShiftRight<24>(hn::ShiftLeftSame(hn::BitCast(Signed(), b), 24 - shift));
    }
    return hn::BitCast(Floats(), total);
#endif
  } else {
#if HWY_TARGET == HWY_AVX2
    // One statement, or GCC puts the additions off and runs out of registers.
    __m256 product;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
        : "+x"(sum.raw), "=&x"(product)
        : "x"(a.raw), "x"(b.raw));
    return sum;
#else
    const auto x = hn::BitCast(Signed(), a);
    const auto y = hn::BitCast(Signed(), b);
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3
    const hn::Vec<Signed> product{_mm512_madd_epi16(x.raw, y.raw)};
#else
    const auto product =
        hn::ShiftRight<16>(x) * hn::ShiftRight<16>(y) +
        hn::ShiftRight<16>(hn::ShiftLeft<16>(x)) * hn::ShiftRight<16>(hn::ShiftLeft<16>(y));
#endif
    return hn::BitCast(Floats(), hn::BitCast(Signed(), sum) + product);
#endif
  }
}

template <Words kWords, int kRows, int kVectors>
HWY_INLINE void add_outer_product(const float* const (&left)[kRows], int64_t k, const float* panel,
                                  Vector (&sums)[kRows][kVectors]) {
  Vector right[kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < kVectors; ++v) right[v] = load(panel + (k * kVectors + v) * kLanes);
#pragma GCC unroll 6
  for (int row = 0; row < kRows; ++row) {
    const Vector factor = splat(left[row][k]);
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      sums[row][v] = add_product<kWords>(factor, right[v], sums[row][v]);
  }
}

template <int kVectors, int kLocality>
HWY_INLINE void prefetch_row(const float* row) {
#pragma GCC unroll 4
  for (int64_t i = 0; i < kVectors * kLanes; i += kLineFloats)
    __builtin_prefetch(row + i, 0, kLocality);
}

template <Words kWords, int kRows, int kVectors>
void multiply_blocks(const Product& product, Range rows, Lookahead& lookahead) {
  const int64_t stride = product.left_stride;
  const float* next_panel = product.next_panel != nullptr ? product.next_panel : product.panel;
  for (int64_t first_row = rows.first; first_row < rows.end(); first_row += kRows) {
    Vector sums[kRows][kVectors];
#pragma GCC unroll 24
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = splat(0);

    const float* left[kRows];
    const float* left_row = product.left + first_row * stride;
    const float* out_row =
        (product.addend != nullptr ? product.addend : product.out) + first_row * product.out_stride;
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      left[row] = left_row;
      prefetch_row<kVectors, 3>(out_row);
      left_row = opaque(left_row + stride);
      out_row = opaque(out_row + product.out_stride);
    }

    const float* panel = product.panel;
    int64_t depth = product.depth;
    for (; depth >= kLineFloats; depth -= kLineFloats) {
      lookahead.step();
      prefetch_row<kVectors, 2>(next_panel);
      next_panel += kVectors * kLanes;
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) __builtin_prefetch(left[row] + kRows * stride);
      // Unrolled any further, the loop makes GCC spill sums.
#pragma GCC unroll 1
      for (int64_t k = 0; k < kLineFloats; k += 2) {
        add_outer_product<kWords>(left, k, panel, sums);
        add_outer_product<kWords>(left, k + 1, panel, sums);
      }
#pragma GCC unroll 6
      for (int row = 0; row < kRows; ++row) left[row] = opaque(left[row] + kLineFloats);
      panel += kLineFloats * kVectors * kLanes;
    }
    if (depth > 0) lookahead.step();
    for (int64_t k = 0; k < depth; ++k) add_outer_product<kWords>(left, k, panel, sums);
    if constexpr (kWords == Words::kInt16Pairs || kWords == Words::kInt8Quads) {
      const float* surplus = panel + depth * kVectors * kLanes;
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kVectors; ++i) {
        Vector& sum = sums[i / kVectors][i % kVectors];
        auto whole = hn::BitCast(Signed(), sum);
        if constexpr (kWords == Words::kInt8Quads)
          whole -= hn::BitCast(Signed(), load(surplus + i % kVectors * kLanes));
        sum = hn::ConvertTo(Floats(), whole);
      }
    }
    if constexpr (kWords == Words::kBFloat16Pairs) {
#pragma GCC unroll 24
      for (int i = 0; i < kRows * kVectors; ++i)
        sums[i / kVectors][i % kVectors] *= splat(product.factor);
    }
    store_sums(product, first_row, sums);
  }
}

constexpr int kShapeCount = kBlockRows * kPanelVectors;

template <int... kIndex>
constexpr auto list_block_shapes(std::integer_sequence<int, kIndex...> /*indices*/) {
  return std::array{
      &multiply_blocks<Words{kIndex / kShapeCount}, kIndex % kShapeCount / kPanelVectors + 1,
                       kIndex % kPanelVectors + 1>...};
}

}  // namespace

void append_surplus(float* panel, int64_t depth, int64_t width) {
  constexpr int kChains = 4;
  const Vector offsets = hn::BitCast(Floats(), hn::Set(Unsigned(), 0x80808080));
  for (int64_t column = 0; column < width; column += kLanes) {
    Vector sums[kChains] = {splat(0), splat(0), splat(0), splat(0)};
    for (int64_t k = 0; k < depth; k += kChains) {
#pragma GCC unroll 4
      for (int i = 0; i < kChains; ++i) {
        if (k + i == depth) break;
        sums[i] = add_product<Words::kInt8Quads>(offsets, load(panel + (k + i) * width + column),
                                                 sums[i]);
      }
    }
    auto total = hn::Zero(Signed());
    for (const Vector& sum : sums) total += hn::BitCast(Signed(), sum);
    store(hn::BitCast(Floats(), total), panel + depth * width + column);
  }
}

void multiply(const Product& product, Lookahead& lookahead) {
  static constexpr auto kShapes =
      list_block_shapes(std::make_integer_sequence<int, 4 * kShapeCount>());
  const auto* shapes = kShapes.data() + static_cast<int64_t>(product.words) * kShapeCount;
  const int64_t vectors = divide_up(product.columns, kLanes);
  const auto run = [&](int64_t height, Range rows) {
    if (rows.count > 0)
      shapes[(height - 1) * kPanelVectors + vectors - 1](product, rows, lookahead);
  };
  // A short block would wait on its own sums, so the last two blocks share their rows evenly.
  const int64_t rest = product.rows % kBlockRows;
  const int64_t tail = rest == 0 ? 0 : std::min(product.rows, kBlockRows + rest);
  const int64_t last = tail > kBlockRows ? tail / 2 : tail;
  run(kBlockRows, {0, product.rows - tail});
  run(tail - last, {product.rows - tail, tail - last});
  run(last, {product.rows - last, last});
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
