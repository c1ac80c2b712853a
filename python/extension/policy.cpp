#include "policy.h"

#include <set>
#include <unordered_map>

namespace polytrace::python::policy {
namespace {

// Held for good, like the module itself.
py::handle lookup(const char* name) {
  return py::object(py::module_::import("polytrace._policy").attr(name)).release();
}

template <class Enum, class... Arguments>
Enum ask(py::handle question, Arguments... arguments) {
  return static_cast<Enum>(question(py::handle(arguments)...).template cast<int>());
}

bool is_any_of(PyObject* object, py::handle classes) {
  for (const py::handle type : classes) {
    if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.ptr()))) return true;
  }
  return false;
}

// Loaded up front: importing can let go of the GIL, which a static being initialized must not.
struct Policy {
  py::handle purity_of = lookup("purity_of");
  py::handle name_of_builtin = lookup("name_of_builtin");
  py::handle setting_behind = lookup("setting_behind");
  py::handle is_pure_script = lookup("is_pure_script");
  py::handle holder_of = lookup("holder_of");
  py::handle kind_of_code = lookup("kind_of_code");
  py::handle purity_of_class = lookup("purity_of_class");
  py::handle describe = lookup("describe");
  py::handle is_library_class = lookup("is_library_class");
  py::handle tables = lookup("LIBRARY_TABLES");
  py::handle instance_test = lookup("INSTANCE_TEST");
  py::handle subclass_test = lookup("SUBCLASS_TEST");
  py::handle opaque = lookup("OPAQUE_CLASSES");
  py::handle loggers = lookup("LOGGER_CLASSES");
  py::handle by_identity = lookup("IDENTITY_CLASSES");
  py::handle partial = lookup("PARTIAL_CLASS");
  py::handle namespace_class = lookup("NAMESPACE_CLASS");
  std::set<std::string, std::less<>> libraries;
  std::unordered_map<const PyMethodDef*, Purity> purities;
  std::unordered_map<const PyTypeObject*, Holder> holders;
};

Policy* loaded = nullptr;

}  // namespace

void load() {
  loaded = new Policy();
  for (const py::handle name : lookup("LIBRARIES")) loaded->libraries.emplace(text_of(name.ptr()));
  native_base(&PyBaseObject_Type);
}

Purity purity_of(PyObject* function) {
  if (!PyCFunction_Check(function)) return Purity::Impure;
  const auto* builtin = reinterpret_cast<PyCFunctionObject*>(function);
  // Every type's `__new__` has the same definition.
  if (std::string_view(builtin->m_ml->ml_name) == "__new__") {
    return ask<Purity>(loaded->purity_of, function);
  }
  if (const auto known = loaded->purities.find(builtin->m_ml); known != loaded->purities.end()) {
    return known->second;
  }
  const auto purity = ask<Purity>(loaded->purity_of, function);
  // A function of a module may own its definition, whose address must not be reused. A method's
  // belongs to its type, and the method holds its object.
  if (builtin->m_module != nullptr) Py_INCREF(function);
  return loaded->purities[builtin->m_ml] = purity;
}

Purity purity_of_class(PyTypeObject* native) {
  return ask<Purity>(loaded->purity_of_class, as_object(native));
}

std::string name_of_builtin(PyObject* function) {
  return loaded->name_of_builtin(py::handle(function)).cast<std::string>();
}

py::object setting_behind(PyObject* function) {
  return loaded->setting_behind(py::handle(function));
}

bool is_pure_script(PyObject* function) {
  return loaded->is_pure_script(py::handle(function)).cast<bool>();
}

py::object describe(PyObject* object) { return loaded->describe(py::handle(object)); }

bool is_instance_test(PyObject* function) { return function == loaded->instance_test.ptr(); }
bool is_subclass_test(PyObject* function) { return function == loaded->subclass_test.ptr(); }

py::object test_subclass(PyObject* pair) {
  return checked(PyObject_Call(loaded->subclass_test.ptr(), pair, nullptr));
}

Holder holder_of(PyTypeObject* native) {
  if (const auto known = loaded->holders.find(native); known != loaded->holders.end()) {
    return known->second;
  }
  const bool has_unlisted_ways_in =
      native->tp_getattro != PyObject_GenericGetAttr ||
      (native->tp_as_buffer != nullptr && native->tp_as_buffer->bf_getbuffer != nullptr);
  const auto holder =
      ask<Holder>(loaded->holder_of, as_object(native), has_unlisted_ways_in ? Py_True : Py_False);
  Py_INCREF(native);
  return loaded->holders[native] = holder;
}

Code kind_of_code(PyCodeObject* code, PyObject* globals) {
  PyObject* module = PyDict_GetItemString(globals, "__name__");
  if (module == nullptr || !PyUnicode_Check(module)) return Code::Model;
  return ask<Code>(loaded->kind_of_code, module, code->co_name);
}

bool is_library(PyObject* module_name) {
  const std::string_view name = text_of(module_name);
  return loaded->libraries.contains(name.substr(0, name.find('.')));
}

bool is_library_class(PyTypeObject* type) {
  return loaded->is_library_class(py::handle(as_object(type))).cast<bool>();
}

bool is_library_table(PyObject* object) {
  for (const py::handle table : loaded->tables) {
    if (table.ptr() == object) return true;
  }
  return false;
}

bool is_opaque(PyObject* object) { return is_any_of(object, loaded->opaque); }
bool is_logger(PyObject* object) { return is_any_of(object, loaded->loggers); }
bool is_guarded_by_identity(PyObject* object) { return is_any_of(object, loaded->by_identity); }
bool is_partial(PyObject* object) { return py::type::handle_of(object).is(loaded->partial); }

bool is_plain_base(PyTypeObject* native) {
  return native == &PyBaseObject_Type || as_object(native) == loaded->namespace_class.ptr();
}

}  // namespace polytrace::python::policy
