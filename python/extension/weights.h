// The bindings behind load_weights and shard.
#pragma once

#include <pybind11/pybind11.h>

namespace polytrace::python {

void bind_weights(pybind11::module_& module);

}  // namespace polytrace::python
