// Takes nested IValues apart and puts them together again.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <string>

#include "trace/refusal.h"

namespace polytrace::api {

// Copies the tuples, lists and dicts in `tree`, with `replace` applied to everything else, in
// order. Appends how they nest to `structure`. Refuses, for `reason`, what it cannot look into.
c10::IValue map_leaves(const c10::IValue& tree, std::string& structure, trace::Reason reason,
                       c10::function_ref<c10::IValue(const c10::IValue&)> replace);

// Appends the kind and the bits of a number, a string, a device or None.
void append_constant(std::string& key, const c10::IValue& constant);

}  // namespace polytrace::api
