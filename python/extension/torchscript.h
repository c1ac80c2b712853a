// The bindings behind warm and sweep, and behind export, trace, load and check.
#pragma once

#include <pybind11/pybind11.h>

namespace polytrace::python {

void bind_torchscript(pybind11::module_& module);

}  // namespace polytrace::python
