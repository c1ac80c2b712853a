// A model and its `inputs`, as either language presents them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <string>
#include <vector>

#include "polytrace/reports.h"
#include "runtime/function.h"

namespace polytrace::sweeping {

// A call that is yet to be made.
struct Call {
  std::vector<at::Tensor> tensors;  // each once, in the order of their symbols
  std::string form;                 // equal if the other arguments are
  // `stand_ins`, unless empty, take the place of the tensors.
  std::function<runtime::WatchResult(std::span<const at::Tensor> stand_ins)> watch;
};

// An interrupt must not be thrown as a std::exception, which counts as the model's own error.
struct Model {
  std::string name;
  std::function<Call(const Size&)> call_at;
};

}  // namespace polytrace::sweeping
