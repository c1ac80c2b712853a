// The matrix product under every convolution and linear layer.
#if defined(POLYTRACE_MULTIPLY_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef POLYTRACE_MULTIPLY_INL_H
#undef POLYTRACE_MULTIPLY_INL_H
#else
#define POLYTRACE_MULTIPLY_INL_H
#endif

#include "backends/cpu/elements-inl.h"
#include "backends/cpu/linear.h"
#include "backends/cpu/lookahead.h"

HWY_BEFORE_NAMESPACE();
namespace polytrace::cpu::HWY_NAMESPACE {

// The sums that stay in registers: 12 of 16, or 24 of 32.
inline constexpr int kBlockRows = 6;
inline constexpr int kPanelVectors = kLanes == 16 || HWY_ARCH_ARM_A64 ? 4 : 2;
inline constexpr int64_t kPanelWidth = kPanelVectors * kLanes;

// out = left * panel + bias + addend, for at most `kPanelWidth` columns.
struct Product {
  int64_t rows;
  int64_t depth;
  int64_t columns;
  const float* left;
  int64_t left_stride;
  const float* panel;  // [depth, columns rounded up to whole vectors]
  float* out;
  int64_t out_stride;
  const float* bias = nullptr;        // one row
  const float* addend = nullptr;      // with the stride of `out`, and may be `out`
  const float* next_panel = nullptr;  // to prefetch
  Words words = Words::kFloats;       // of `left` and `panel`, in which the depth counts
  float factor = 1;                   // of the sums of bfloat16 pairs
};

// How often `multiply` steps its lookahead.
constexpr int64_t lookahead_steps(int64_t rows, int64_t depth) {
  return divide_up(rows, kBlockRows) * divide_up(depth, kLineFloats);
}

// The instruction for int8 takes one side unsigned. So each byte of `left` holds 128 more, and the
// panel has one more row: what that adds to each sum.
void append_surplus(float* panel, int64_t depth, int64_t width);

void multiply(const Product& product, Lookahead& lookahead);

}  // namespace polytrace::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
