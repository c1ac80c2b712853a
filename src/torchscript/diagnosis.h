// Says where in the original source a trace fails.
#pragma once

#include <c10/util/FunctionRef.h>

#include <string>

namespace polytrace::torchscript {

// Runs a trace that is known to fail. Gives the error, the line of the failing operation and the
// line of the last upsample that fed it, as far as the trace knows them.
std::string diagnose(c10::function_ref<void()> run);

}  // namespace polytrace::torchscript
