// What warm, export and check make of watched calls, in either language.
#pragma once

#include <c10/util/FunctionRef.h>

#include <span>
#include <string>
#include <vector>

#include "polytrace/reports.h"
#include "runtime/function.h"
#include "torchscript/lowering.h"

namespace polytrace::api {

// Watches a call again while the reason for its fallback may pass.
runtime::WatchResult settle(c10::function_ref<runtime::WatchResult()> watch);

// With `for_export`, throws std::runtime_error unless one file can serve every size.
std::vector<Hole> warm(const std::string& model, std::span<const Size> sizes,
                       c10::function_ref<runtime::WatchResult(Size)> watch, bool for_export);

// From the first of a state's `branch_sets`. Warns that the others are left out.
torchscript::Method method_of(std::string name, std::string model,
                              std::span<const std::shared_ptr<runtime::BranchSet>> branch_sets);

// The guards of the first call that the second breaks, with their source lines.
std::string branch_between(const runtime::WatchResult& first, const runtime::WatchResult& second);

}  // namespace polytrace::api
