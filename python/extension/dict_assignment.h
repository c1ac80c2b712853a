// What Python offers no way to do with an object's `__dict__`.
#pragma once

#include "objects.h"

namespace polytrace::python {

// From now on, a dict of exactly this class gets the call `before_given_to(owner)`.
void report_assignments_of(const py::type& dict_class);

// In place, so that whoever holds the dict still holds the object's attributes. The old class and
// the new are `dict` or a subclass with empty `__slots__`.
void set_class_of(const py::dict& attributes, const py::type& dict_class);

}  // namespace polytrace::python
