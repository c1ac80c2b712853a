// Interprets a formula of src/ops/formula.h. See launch.h for how kernels are written.
#pragma once

#include "backends/cuda/pointwise.h"
#include "ops/formula.h"

namespace polytrace::cuda {

// All threads take the same branches. The stack moves as a whole, so that it stays in registers.
struct Formula : OnePhase {
  struct Input {
    Operand array;
    int64_t sample_stride;
    int64_t row_stride;
    int64_t column_stride;  // 0 or 1, unless the tiling's pack is 1
  };

  void* output;
  int count;
  char steps[ops::formula::kMostSteps];
  float constants[ops::formula::kMostSteps / 2];
  Input inputs[ops::formula::kMostInputs];

  template <class Types>
  static POLYTRACE_DEVICE float apply(char step, float x, float y) {
    namespace formula = ops::formula;
    switch (step) {
      case '+':
        return x + y;
      case '-':
        return x - y;
      case '/':
        return x / y;
      case formula::kSilu:
        return x / (1 + expf(-x));
      case formula::kSigmoid:
        return 1 / (1 + expf(-x));
      case formula::kRelu:
        return x < 0 ? 0 : x;
      case formula::kGelu:
        return gelu(x);
      case formula::kTanhGelu:
        return 0.5F * x * (1 + tanhf(0.7978845608F * (x + 0.044715F * x * x * x)));
      case formula::kToBFloat16:
        return static_cast<float>(typename Types::BFloat16(x));
      case formula::kToFloat16:
        return static_cast<float>(typename Types::Float16(x));
      default:  // a product or a square
        return x * y;
    }
  }

  template <class T, int N, class Types>
  POLYTRACE_DEVICE void run(int /*phase*/, const Thread& thread) const {
    namespace formula = ops::formula;
    constexpr int kDepth = formula::kMostDepth;
    const Tiling::Share share = tiling.share_of(thread);
    for (int64_t row = share.first; row < share.end; row += tiling.down) {
      Floats<N> stack[kDepth] = {};
      for (int index = 0, constant = 0; index < count; ++index) {
        const char step = steps[index];
        if (step < formula::kFirstInput && step != formula::kConstant) {
          const bool is_binary = step == '+' || step == '-' || step == '*' || step == '/';
          POLYTRACE_UNROLL
          for (int i = 0; i < N; ++i) {
            const float last = stack[0].at[i];
            stack[0].at[i] = apply<Types>(step, is_binary ? stack[1].at[i] : last, last);
          }
          if (!is_binary) continue;
          POLYTRACE_UNROLL
          for (int i = 1; i + 1 < kDepth; ++i) stack[i] = stack[i + 1];
          continue;
        }
        POLYTRACE_UNROLL
        for (int i = kDepth - 1; i > 0; --i) stack[i] = stack[i - 1];
        if (step == formula::kConstant) {
          stack[0] = load_or<T, N>(constants[constant++], nullptr, 0);
          continue;
        }
        const Input& input = inputs[step - formula::kFirstInput];
        const int64_t offset = share.sample * input.sample_stride + row * input.row_stride +
                               share.column * input.column_stride;
        stack[0] = input.column_stride != 0
                       ? input.array.at<Types, N>(offset)
                       : load_or<T, N>(input.array.at<Types, 1>(offset).at[0], nullptr, 0);
      }
      store<T>(output, tiling.offset(share, row), stack[0]);
    }
  }
};

}  // namespace polytrace::cuda
