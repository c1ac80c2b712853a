#include "dict_assignment.h"

#include <utility>

namespace polytrace::python {
namespace {

// Guarded by the GIL.
PyObject* reported_dict_class = nullptr;  // owned
setter written_class_setter = nullptr;
setter built_in_class_setter = PyObject_GenericSetDict;

template <const setter& plain_setter>
int report_and_set(PyObject* owner, PyObject* dict, void* closure) {
  if (dict != nullptr && as_object(Py_TYPE(dict)) == reported_dict_class) {
    PyObject* const result = PyObject_CallMethod(dict, "before_given_to", "(O)", owner);
    if (result == nullptr) return -1;
    Py_DECREF(result);
  }
  return plain_setter(owner, dict, closure);
}

PyGetSetDef built_in_class_definition{"__dict__", PyObject_GenericGetDict,
                                      report_and_set<built_in_class_setter>, nullptr, nullptr};

// All classes that are written in Python share two definitions of `__dict__`: one if they also
// bring weak references, and one if not.
void watch_written_classes() {
  for (const char* slots : {"__dict__ __weakref__", "__dict__"}) {
    const py::dict body(py::arg("__slots__") = py::str(slots).attr("split")());
    const py::object sample = py::handle(as_object(&PyType_Type))("Sample", py::tuple(), body);
    const py::object descriptor = sample.attr("__dict__")["__dict__"];
    setter& set = reinterpret_cast<PyGetSetDescrObject*>(descriptor.ptr())->d_getset->set;
    const setter reporting = report_and_set<written_class_setter>;
    if (set != reporting) written_class_setter = std::exchange(set, reporting);
  }
}

// A class such as OrderedDict has a definition of its own, which may be read-only.
void watch_built_in_classes() {
  const py::str name("__dict__");
  for (const py::handle type : with_subclasses(&PyBaseObject_Type)) {
    PyObject* const found = _PyType_Lookup(reinterpret_cast<PyTypeObject*>(type.ptr()), name.ptr());
    if (found == nullptr || !Py_IS_TYPE(found, &PyGetSetDescr_Type)) continue;
    PyGetSetDef*& definition = reinterpret_cast<PyGetSetDescrObject*>(found)->d_getset;
    if (definition->get == PyObject_GenericGetDict && definition->set == built_in_class_setter) {
      definition = &built_in_class_definition;
    }
  }
}

}  // namespace

void report_assignments_of(const py::type& dict_class) {
  reported_dict_class = dict_class.inc_ref().ptr();
  watch_written_classes();
  watch_built_in_classes();
}

void set_class_of(const py::dict& attributes, const py::type& dict_class) {
  // A dict that shares its keys with other instances' is copied past its class's methods.
  // `popitem` gives it keys of its own.
  attributes["<last>"] = py::none();
  attributes.attr("popitem")();

  PyTypeObject* const old_class = Py_TYPE(attributes.ptr());
  auto* const new_class = reinterpret_cast<PyTypeObject*>(dict_class.ptr());
  if (new_class != &PyDict_Type) Py_INCREF(new_class);
  Py_SET_TYPE(attributes.ptr(), new_class);
  if (old_class != &PyDict_Type) Py_DECREF(old_class);
}

}  // namespace polytrace::python
