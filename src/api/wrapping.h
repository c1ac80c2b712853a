// What the rest of the library may ask of a wrapped C++ model.
#pragma once

#include "polytrace/native_function.h"
#include "runtime/function.h"

namespace polytrace::detail {

runtime::Function& function_of(const NativeFunction& native);
// kUnknownState if nothing was watched in it.
runtime::StateId present_state(const NativeFunction& native);
runtime::WatchResult force_watch(const NativeFunction& native, const Invocation& invocation);

}  // namespace polytrace::detail
