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
  Backend(std::string_view name, std::vector<c10::ScalarType> types, int64_t rows_to_repay_joining,
          std::vector<ir::Kernel> kernels);

  // Whether the node's tensors have one of its types and one device in common, and are not empty.
  bool takes(const ir::Program& program, const ir::Node& node) const;
  // Null unless it supports the node.
  const ir::Kernel* kernel_for(const ir::Program& program, const ir::Node& node) const;

  // Joining weights on each call pays once their input has this many rows for each column.
  const int64_t rows_to_repay_joining;

 private:
  std::vector<c10::ScalarType> types_;
  std::vector<ir::Kernel> kernels_;
};

template <class Function>
ir::Kernel kernel(std::string_view op, Function* function,
                  decltype(ir::Kernel::supports) supports = nullptr) {
  return {op, c10::KernelFunction::makeFromUnboxedRuntimeFunction(function), supports, {}};
}

}  // namespace polytrace::ops
