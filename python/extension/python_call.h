// Presents a Python call to the runtime.
#pragma once

#include "engine.h"

namespace polytrace::python {

py::object make_call(Engine& engine, const py::tuple& args, const py::dict& kwargs);

}  // namespace polytrace::python
