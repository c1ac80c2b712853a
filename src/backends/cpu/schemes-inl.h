// Winograd's minimal filtering algorithms for three taps, each as its three transforms along one
// axis: `kOutputs` results come from `kInputs` pixels with `kPoints` multiplications, and the next
// tile starts `kStep` pixels on. Constant factors sit in the output transform, which runs least.
#if defined(POLYTRACE_SCHEMES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef POLYTRACE_SCHEMES_INL_H
#undef POLYTRACE_SCHEMES_INL_H
#else
#define POLYTRACE_SCHEMES_INL_H
#endif

#include "backends/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {

// F(2, 3) on the points 0, 1, -1 and infinity.
struct Winograd2 {
  static constexpr int kInputs = 4, kPoints = 4, kOutputs = 2, kStep = 2;

  static HWY_INLINE void input(const Vector* d, Vector* v) {
    v[0] = d[0] - d[2];
    v[1] = d[1] + d[2];
    v[2] = d[2] - d[1];
    v[3] = d[3] - d[1];
  }

  static HWY_INLINE void weight(const Vector* g, Vector* u) {
    const Vector even = g[0] + g[2];
    u[0] = g[0];
    u[1] = even + g[1];
    u[2] = even - g[1];
    u[3] = g[2];
  }

  static HWY_INLINE void output(const Vector* m, Vector* y) {
    y[0] = hn::MulAdd(splat(0.5F), m[1] + m[2], m[0]);
    y[1] = hn::MulAdd(splat(0.5F), m[1] - m[2], m[3]);
  }
};

// F(4, 3) on the points 0, a, -a, b, -b and infinity. These a and b round less than 1 and 2.
struct Winograd4 {
  static constexpr int kInputs = 6, kPoints = 6, kOutputs = 4, kStep = 4;
  static constexpr float kA = 0.625F, kB = 1.5F, kAA = kA * kA, kBB = kB * kB;

  // even + point * odd, and even - point * odd.
  static HWY_INLINE void both_signs(float point, Vector even, Vector odd, Vector* pair) {
    pair[0] = hn::MulAdd(splat(point), odd, even);
    pair[1] = hn::NegMulAdd(splat(point), odd, even);
  }

  static HWY_INLINE void input(const Vector* d, Vector* v) {
    const Vector even_a = hn::NegMulAdd(splat(kBB), d[2], d[4]);
    const Vector odd_a = hn::NegMulAdd(splat(kBB), d[1], d[3]);
    v[0] = hn::NegMulAdd(splat(kAA), hn::NegMulAdd(splat(kBB), d[0], d[2]), even_a);
    both_signs(kA, even_a, odd_a, v + 1);
    both_signs(kB, hn::NegMulAdd(splat(kAA), d[2], d[4]), hn::NegMulAdd(splat(kAA), d[1], d[3]),
               v + 3);
    v[5] = hn::NegMulAdd(splat(kAA), odd_a, hn::NegMulAdd(splat(kBB), d[3], d[5]));
  }

  static HWY_INLINE void weight(const Vector* g, Vector* u) {
    u[0] = g[0];
    both_signs(kA, hn::MulAdd(splat(kAA), g[2], g[0]), g[1], u + 1);
    both_signs(kB, hn::MulAdd(splat(kBB), g[2], g[0]), g[1], u + 3);
    u[5] = g[2];
  }

  static HWY_INLINE void output(const Vector* m, Vector* y) {
    // The denominators of Lagrange's polynomials.
    const Vector scale_a = splat(1 / (2 * kAA * (kAA - kBB)));
    const Vector scale_b = splat(1 / (2 * kBB * (kBB - kAA)));
    const Vector even_a = (m[1] + m[2]) * scale_a;
    const Vector odd_a = (m[1] - m[2]) * scale_a;
    const Vector even_b = (m[3] + m[4]) * scale_b;
    const Vector odd_b = (m[3] - m[4]) * scale_b;
    y[0] = hn::MulAdd(splat(1 / (kAA * kBB)), m[0], even_a + even_b);
    y[1] = hn::MulAdd(splat(kA), odd_a, splat(kB) * odd_b);
    y[2] = hn::MulAdd(splat(kAA), even_a, splat(kBB) * even_b);
    y[3] = hn::MulAdd(splat(kA * kAA), odd_a, hn::MulAdd(splat(kB * kBB), odd_b, m[5]));
  }
};

// F(4, 3) for doubled pixels. Its six inputs are d0, d1, d1, d2, d2, d3, so it reads the source
// image, and five multiplications suffice.
struct WinogradUpsampled {
  static constexpr int kInputs = 4, kPoints = 5, kOutputs = 4, kStep = 2;

  static HWY_INLINE void input(const Vector* d, Vector* v) {
    v[0] = d[0] - d[2];
    v[1] = d[1] + d[2];
    v[2] = d[2] - d[1];
    v[3] = v[2];
    v[4] = d[3] - d[1];
  }

  static HWY_INLINE void weight(const Vector* g, Vector* u) {
    u[0] = g[0];
    u[1] = g[0] + g[1] + g[2];
    u[2] = g[1];
    u[3] = g[2] - g[0];
    u[4] = g[2];
  }

  static HWY_INLINE void output(const Vector* m, Vector* y) {
    const Vector half = splat(0.5F);
    y[0] = hn::MulAdd(half, m[1] - m[2] - m[3], m[0]);
    y[1] = half * (m[1] - m[2] + m[3]);
    y[2] = half * (m[1] + m[2] + m[3]);
    y[3] = hn::MulAdd(half, m[1] + m[2] - m[3], m[4]);
  }
};

// Applies a transform along both axes, from `read(row, column)` to `write(row, column, vector)`.
// It reads row by row and writes column by column if `kRowsFirst`, and otherwise the reverse.
template <int kFrom, int kTo, void (*kTransform)(const Vector*, Vector*), bool kRowsFirst,
          class Read, class Write>
HWY_INLINE void transform_tile(const Read& read, const Write& write) {
  Vector halfway[kFrom][kTo];
  Vector from[kFrom];
#pragma GCC unroll 6
  for (int64_t line = 0; line < kFrom; ++line) {
#pragma GCC unroll 6
    for (int64_t i = 0; i < kFrom; ++i) from[i] = kRowsFirst ? read(line, i) : read(i, line);
    kTransform(from, halfway[line]);
  }
#pragma GCC unroll 6
  for (int64_t line = 0; line < kTo; ++line) {
    Vector to[kTo];
#pragma GCC unroll 6
    for (int64_t i = 0; i < kFrom; ++i) from[i] = halfway[i][line];
    kTransform(from, to);
#pragma GCC unroll 6
    for (int64_t i = 0; i < kTo; ++i) kRowsFirst ? write(i, line, to[i]) : write(line, i, to[i]);
  }
}

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
