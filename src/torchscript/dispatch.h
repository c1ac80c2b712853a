// The TorchScript source that tries each branch's guards in turn, and runs the one that admits a
// call.
#pragma once

#include <string>

#include "torchscript/body.h"
#include "torchscript/lowering.h"

namespace polytrace::torchscript {

// How the generated functions reach the weights and each other.
struct Convention {
  std::string parameter;  // the first of each
  std::string prefix;     // of a call
  std::string passed;     // before a call's inputs
};

// Defines `method.name`, and helpers whose names start with an underscore and that name.
// `listing` is kept as a string in one of them.
std::string dispatch_source(const Method& method, const Convention& convention,
                            const std::string& listing, Weights& weights);

}  // namespace polytrace::torchscript
