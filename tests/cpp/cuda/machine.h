// Runs the CUDA kernels' own code on the CPU, one thread after the other.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Float8_e4m3fn.h>
#include <c10/util/Half.h>

#include <algorithm>
#include <array>
#include <limits>

#include "backends/cuda/launch.h"

namespace polytrace::cuda::test {

struct Machine {
  using Float16 = c10::Half;
  using BFloat16 = c10::BFloat16;
  using Fp8 = c10::Float8_e4m3fn;

  int64_t last_blocks = std::numeric_limits<int64_t>::max();  // the others are left out

  // Shared memory starts as NaN, and odd blocks run backwards, so a missing barrier shows.
  template <class T, int N, class Kernel>
  void start(const Kernel& kernel) const {
    std::array<float, Kernel::kSharedFloats> shared{};
    for (int64_t block = std::max<int64_t>(kernel.blocks() - last_blocks, 0);
         block < kernel.blocks(); ++block) {
      shared.fill(std::numeric_limits<float>::quiet_NaN());
      for (int phase = 0; phase < Kernel::kPhases; ++phase) {
        for (int i = 0; i < kThreads; ++i) {
          const Thread thread{block, block % 2 == 0 ? i : kThreads - 1 - i, shared.data()};
          kernel.template run<T, N, Machine>(phase, thread);
        }
      }
    }
  }
};

}  // namespace polytrace::cuda::test
