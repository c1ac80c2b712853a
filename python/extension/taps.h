// Reports what the profile hook does not: built-ins that C calls, and look-ups of attributes.
#pragma once

#include "objects.h"

namespace polytrace::python::taps {

// Called on every thread, before the event. Each returns 0, or -1 with an error set.
struct Listener {
  // `callee` is a built-in function, a method descriptor or a slot wrapper.
  int (*on_call)(PyObject* callee, PyObject* arguments);
  int (*on_lookup)(PyObject* module, PyObject* name);
  int (*on_attribute)(PyObject* instance, PyObject* name);
};

// Reroutes slots of the interpreter's own types until `remove`. The two must alternate.
void install(Listener listener);
void remove();
// Reports look-ups in the instances of one class whenever the taps are installed. False if it
// cannot.
bool add_class(PyTypeObject* type);

}  // namespace polytrace::python::taps
