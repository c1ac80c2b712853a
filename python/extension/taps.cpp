#include "taps.h"

#include <array>
#include <utility>
#include <vector>

namespace polytrace::python::taps {
namespace {

struct Callable {
  PyTypeObject* type;
  ternaryfunc call = type->tp_call;
  unsigned long vectorcall = type->tp_flags & Py_TPFLAGS_HAVE_VECTORCALL;
};

const std::array<Callable, 4> callables{
    {{&PyCFunction_Type}, {&PyCMethod_Type}, {&PyMethodDescr_Type}, {&PyWrapperDescr_Type}}};
const getattrofunc plain_lookup = PyModule_Type.tp_getattro;

// Guarded by the GIL.
Listener listening{};
std::vector<PyTypeObject*> module_classes;  // owned
PyWrapperDescrObject* lookup_wrapper = nullptr;
getattrofunc plain_attribute = nullptr;  // which every class with a `__getattr__` shares

template <size_t Index>
PyObject* tapped_call(PyObject* callee, PyObject* arguments, PyObject* keywords) {
  if (listening.on_call(callee, arguments) < 0) return nullptr;
  return callables[Index].call(callee, arguments, keywords);
}

// A class that is made meanwhile inherits this for good, so it works after `remove` too.
PyObject* tapped_lookup(PyObject* module, PyObject* name) {
  if (listening.on_lookup(module, name) < 0) return nullptr;
  return plain_lookup(module, name);
}

PyObject* tapped_attribute(PyObject* instance, PyObject* name) {
  if (listening.on_attribute(instance, name) < 0) return nullptr;
  return plain_attribute(instance, name);
}

// `f.__call__()` goes past the slot, to the function that its wrapper holds.
void set_call(PyTypeObject* type, ternaryfunc call) {
  type->tp_call = call;
  static PyObject* const name = PyUnicode_InternFromString("__call__");
  auto* wrapper = reinterpret_cast<PyWrapperDescrObject*>(_PyType_Lookup(type, name));
  if (PyDescr_TYPE(wrapper) == type) wrapper->d_wrapped = reinterpret_cast<void*>(call);
}

}  // namespace

void install(Listener listener) {
  const py::list classes = with_subclasses(&PyModule_Type);
  const py::object wrapper = py::handle(as_object(&PyModule_Type)).attr("__getattribute__");
  module_classes.reserve(classes.size());
  listening = listener;
  for (const py::handle module_class : classes) {
    auto* type = reinterpret_cast<PyTypeObject*>(module_class.ptr());
    if (type->tp_getattro != plain_lookup) continue;
    module_class.inc_ref();
    module_classes.push_back(type);
    type->tp_getattro = tapped_lookup;
  }
  // A subclass with a `__getattr__` comes this way.
  lookup_wrapper = reinterpret_cast<PyWrapperDescrObject*>(wrapper.ptr());
  lookup_wrapper->d_wrapped = reinterpret_cast<void*>(tapped_lookup);

  // Without the flag, every call goes through `tp_call`.
  constexpr std::array<ternaryfunc, 4> kTapped{tapped_call<0>, tapped_call<1>, tapped_call<2>,
                                               tapped_call<3>};
  for (size_t i = 0; i < callables.size(); ++i) {
    callables[i].type->tp_flags &= ~Py_TPFLAGS_HAVE_VECTORCALL;
    set_call(callables[i].type, kTapped[i]);
  }
}

// For good, since Python stops caching for a class that has been changed too often.
bool add_class(PyTypeObject* type) {
  // Its assignments are seen only if Python code makes them.
  for (const char* name : {"__setattr__", "__delattr__"}) {
    if (!PyFunction_Check(py::getattr(as_object(type), name).ptr())) return false;
  }
  if (type->tp_getattro == tapped_attribute) return true;
  if (plain_attribute == nullptr) {
    const py::object module_class = py::module_::import("torch.nn").attr("Module");
    plain_attribute = reinterpret_cast<PyTypeObject*>(module_class.ptr())->tp_getattro;
  }
  if (type->tp_getattro != plain_attribute) return false;
  type->tp_getattro = tapped_attribute;
  PyType_Modified(type);
  return true;
}

void remove() {
  for (const Callable& callable : callables) {
    set_call(callable.type, callable.call);
    callable.type->tp_flags |= callable.vectorcall;
  }
  lookup_wrapper->d_wrapped = reinterpret_cast<void*>(plain_lookup);
  // A class refers to itself, so letting go of one runs no finalizer.
  for (PyTypeObject* type : std::exchange(module_classes, {})) {
    if (type->tp_getattro == tapped_lookup) type->tp_getattro = plain_lookup;
    Py_DECREF(type);
  }
}

}  // namespace polytrace::python::taps
