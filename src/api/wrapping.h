// What the rest of the library may ask of a wrapped C++ model.
#pragma once

#include "polytrace/engine.h"
#include "runtime/function.h"

namespace polytrace::detail {

runtime::Function& function_of(const Engine& engine);
// kUnknownState if nothing was watched in it.
runtime::StateId present_state(const Engine& engine);
runtime::Study study(const Engine& engine, const Invocation& invocation);

}  // namespace polytrace::detail
