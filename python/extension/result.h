// What a call gives back: its result, and what it wrote to the containers among its arguments.
#pragma once

#include <vector>

#include "arguments.h"
#include "runtime/call.h"

namespace polytrace::python {

// `keeper`, unless null, keeps the constants in the recipe alive. Throws trace::Refused.
runtime::Outcome take_apart(PyObject* result, const Arguments& arguments, const Snapshot& snapshot,
                            Snapshot* keeper);

// The outputs that are in the result, each under its path: ".latent_dist.mean", "[0]".
std::vector<std::pair<std::string, size_t>> named_outputs(const runtime::Recipe& recipe);

// Applies the writes to `arguments` and returns the result.
py::object put_together(const runtime::Recipe& recipe, const std::vector<c10::IValue>& outputs,
                        const Arguments& arguments);

}  // namespace polytrace::python
