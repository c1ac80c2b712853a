// Presents a Python call to the runtime.
#pragma once

#include "engine.h"

namespace polytrace::python {

py::object make_call(Engine& engine, const py::tuple& args, const py::dict& kwargs);

struct RegionCall {
  py::object result;
  runtime::Service service;
  bool is_too_small;
};
RegionCall call_region(Engine& engine, Regions& regions, const py::tuple& args,
                       const py::dict& kwargs);

// Watches the call whatever is known of it, and drops its result.
runtime::WatchResult watch_call(Engine& engine, const py::tuple& args, const py::dict& kwargs);

}  // namespace polytrace::python
