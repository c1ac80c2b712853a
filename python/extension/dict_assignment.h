// Sees a dict become an object's `__dict__`, for which Python has no hook.
#pragma once

#include "objects.h"

namespace polytrace::python {

// From now on, a dict of exactly this class gets the call `before_given_to(owner)`.
void report_assignments_of(const py::type& dict_class);

}  // namespace polytrace::python
