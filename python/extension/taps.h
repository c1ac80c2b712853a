// Reports what the profile hook does not: built-ins that C calls, and look-ups in modules.
#pragma once

#include "objects.h"

namespace polytrace::python::taps {

// Called on every thread, before the event. Each returns 0, or -1 with an error set.
struct Listener {
  // `callee` is a built-in function, a method descriptor or a slot wrapper.
  int (*on_call)(PyObject* callee, PyObject* arguments);
  int (*on_lookup)(PyObject* module, PyObject* name);
};

// Reroutes slots of the interpreter's own types until `remove`. The two must alternate.
void install(Listener listener);
void remove();

}  // namespace polytrace::python::taps
