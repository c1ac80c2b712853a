// One launch of a kernel, as plain data. Nothing here needs libtorch or CUDA's headers.
//
// A kernel is a struct of its arguments. Each thread of its `blocks()` calls `run` for each of
// `kPhases` in turn, with a barrier between them and `kSharedFloats` of the block's own. So the
// same code runs on the GPU and, thread by thread, in the tests on the CPU. `T` is the type of
// the untyped arrays, and `N` the number of elements that a thread moves at once. `Types` has the
// machine's Float16, BFloat16 and Fp8.
#pragma once

#include <variant>

#include "backends/cuda/filters.h"
#include "backends/cuda/formula.h"
#include "backends/cuda/group_norm.h"
#include "backends/cuda/pointwise.h"
#include "backends/cuda/rows.h"

namespace polytrace::cuda {

struct Launch {
  Element element;
  std::variant<AddBiases, Geglu, TransposeFilters, FoldFilters, Interleave, ChannelMoments,
               GroupAffine, ApplyAffine, LayerNorm, QuantizeRows, Formula, Rotary, RmsNorm,
               RotateRows>
      kernel;
};

template <class T, class Machine>
void start_as(const Launch& launch, const Machine& machine) {
  std::visit(
      [&](const auto& kernel) {
        if (kernel.tiling.pack == 1) return machine.template start<T, 1>(kernel);
        machine.template start<T, kPackBytes / sizeof(T)>(kernel);
      },
      launch.kernel);
}

// Calls `machine.start<T, N>(kernel)`.
template <class Machine>
void start(const Launch& launch, const Machine& machine) {
  switch (launch.element) {
    case Element::kFloat16:
      return start_as<typename Machine::Float16>(launch, machine);
    case Element::kBFloat16:
      return start_as<typename Machine::BFloat16>(launch, machine);
    default:
      return start_as<float>(launch, machine);
  }
}

}  // namespace polytrace::cuda
