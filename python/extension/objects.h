// Reading and writing Python objects without running any of their own code.
#pragma once

#include <c10/util/FunctionRef.h>
#include <pybind11/pybind11.h>

#include <string>
#include <string_view>
#include <vector>

namespace polytrace::python {

namespace py = pybind11;

inline py::object borrow(PyObject* object) { return py::reinterpret_borrow<py::object>(object); }
// Takes over a new reference, or throws the pending error if there is none.
py::object checked(PyObject* object);
void checked(int status);
// For a hook that Python calls. Returns -1 with Python's error set if `work` throws.
int without_throwing(c10::function_ref<void()> work);
inline PyObject* as_object(PyTypeObject* type) { return reinterpret_cast<PyObject*>(type); }
std::string_view text_of(PyObject* string);
py::object interned(PyObject* name);
// Both are borrowed from the frame.
inline PyObject* globals_of(PyFrameObject* frame) {
  return checked(PyFrame_GetGlobals(frame)).ptr();
}
inline PyObject* module_name_of(PyFrameObject* frame) {
  return PyDict_GetItemString(globals_of(frame), "__name__");
}
// The arguments of a vector call, without the first `skipped`.
std::pair<py::tuple, py::dict> unpack_call(PyObject* const* arguments, size_t count,
                                           PyObject* names, Py_ssize_t skipped = 0);
// Without its module.
std::string class_name(PyObject* object);

// The nearest ancestor that is written in C, or the type itself.
PyTypeObject* native_base(PyTypeObject* type);
// The type and all that derive from it, each once for every way in which it does.
py::list with_subclasses(PyTypeObject* type);
// Null if the object has none.
py::object instance_dict(PyObject* object);
// Where the object keeps the values of its `__slots__`, with their names.
std::vector<std::pair<const char*, PyObject**>> slots_of(PyObject* object);
// What the garbage collector sees in it, as a tuple.
py::object referents_of(PyObject* object);

// The same object, or an immutable one that no code could tell from it but by identity.
bool same_value(PyObject* a, PyObject* b);

// What a container holds, one level deep.
struct Contents {
  std::vector<py::object> items;       // a dict's keys and values alternate
  std::vector<py::object> attributes;  // names and values alternate

  bool same_as(const Contents& other) const;
};

// For tuples, lists, sets, dicts, cells and plain objects.
Contents contents_of(PyObject* object);
// Replaces the items of a list, set, dict or cell.
void set_items(PyObject* object, const std::vector<py::object>& items);
void set_attributes(PyObject* object, const std::vector<py::object>& attributes);

}  // namespace polytrace::python
