// What a file or a trace makes of a model's watched calls, in either language.
#pragma once

#include <span>
#include <string>

#include "sweeping/warm.h"
#include "torchscript/lowering.h"

namespace polytrace::api {

using sweeping::settle;

// From the first of a state's `branch_sets`. Warns that the others are left out.
torchscript::Method method_of(std::string name, std::string model,
                              std::span<const std::shared_ptr<runtime::BranchSet>> branch_sets);

}  // namespace polytrace::api
