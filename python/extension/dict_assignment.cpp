#include "dict_assignment.h"

#include <utility>

namespace polytrace::python {
namespace {

// Guarded by the GIL.
PyObject* reported_dict_class = nullptr;  // owned
setter plain_dict_setter = nullptr;

int report_and_set_dict(PyObject* owner, PyObject* dict, void* closure) {
  if (dict != nullptr && as_object(Py_TYPE(dict)) == reported_dict_class) {
    PyObject* const result = PyObject_CallMethod(dict, "before_given_to", "(O)", owner);
    if (result == nullptr) return -1;
    Py_DECREF(result);
  }
  return plain_dict_setter(owner, dict, closure);
}

}  // namespace

// All classes that are written in Python share two definitions of `__dict__`: one if they also
// bring weak references, and one if not.
void report_assignments_of(const py::type& dict_class) {
  reported_dict_class = dict_class.inc_ref().ptr();
  for (const char* slots : {"__dict__ __weakref__", "__dict__"}) {
    const py::dict body(py::arg("__slots__") = py::str(slots).attr("split")());
    const py::object sample = py::handle(as_object(&PyType_Type))("Sample", py::tuple(), body);
    const py::object descriptor = sample.attr("__dict__")["__dict__"];
    setter& set = reinterpret_cast<PyGetSetDescrObject*>(descriptor.ptr())->d_getset->set;
    if (set != report_and_set_dict) plain_dict_setter = std::exchange(set, report_and_set_dict);
  }
}

}  // namespace polytrace::python
