// Keeps a size symbolic through the built-ins that would make a plain number of it.
#pragma once

#include "objects.h"

namespace polytrace::python::size_builtins {

// Stands in for `int`, `float`, `round`, `len` and `torch.linspace` on all threads until `remove`.
// They act as ever unless `is_model_running` says yes.
void install(bool (*is_model_running)());
void remove();

// What NumPy finds as a size's `__array__`. It pins the size's value, and not the sizes in it.
py::object array_method_of(PyObject* size);

}  // namespace polytrace::python::size_builtins
