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

// Studies a call again while the reason for its fallback may pass.
runtime::Study settle(c10::function_ref<runtime::Study()> study);

// With `for_export`, throws std::runtime_error unless one file can serve every size.
std::vector<Hole> warm(const std::string& model, std::span<const Size> sizes,
                       c10::function_ref<runtime::Study(Size)> study, bool for_export);

// From the first of a state's `coverages`. Warns that the others are left out.
torchscript::Method method_of(std::string name, std::string model,
                              std::span<const std::shared_ptr<runtime::Coverage>> coverages);

// The guards of the first call that the second breaks, with their source lines.
std::string branch_between(const runtime::Study& first, const runtime::Study& second);

}  // namespace polytrace::api
