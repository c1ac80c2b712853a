// What a kind of device offers: kernels for some of the fused operators in this folder.
//
// An operator means what its reference in ATen computes. A kernel takes tensors of any strides, may
// lay its results out as it likes, and reads weights afresh on every call, so nothing can go stale.
#pragma once

#include <string_view>
#include <vector>

#include "ir/program.h"

namespace polytrace::ops {

class Backend {
 public:
  Backend(std::string_view name, bool mixes_types, int64_t rows_to_repay_joining,
          std::vector<ir::Kernel> kernels);

  // Whether backends make such a result as the node's: floats of 32 or 16 bits, and not empty.
  static bool takes(const ir::Program& program, const ir::Node& node);
  // Null unless it supports the node.
  const ir::Kernel* kernel_for(const ir::Program& program, const ir::Node& node) const;

  // Joining weights on each call pays once their input has this many rows for each column.
  const int64_t rows_to_repay_joining;

 private:
  // Without a `dtype`, an operator's result has its first argument's type. This is whether its
  // other arguments may have other types then.
  bool mixes_types_;
  std::vector<ir::Kernel> kernels_;
};

template <class Function>
ir::Kernel kernel(std::string_view op, Function* function,
                  decltype(ir::Kernel::supports) supports = nullptr,
                  std::string_view any_type = {}) {
  return {op, c10::KernelFunction::makeFromUnboxedRuntimeFunction(function), supports, any_type};
}

}  // namespace polytrace::ops
