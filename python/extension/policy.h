// Asks polytrace._policy what it knows of libraries, and remembers the answers.
#pragma once

#include <cstdint>
#include <string>

#include "objects.h"

namespace polytrace::python::policy {

// The numbers are those of the enums of the same names in _policy.py.
enum class Purity : uint8_t { Pure, Impure, ReadsValues, Setting, Address };
enum class Holder : uint8_t {
  Leaf,
  Frozen,
  Referents,
  Memo,
  ThreadLocal,
  Bytes,
  Scalar,
  Unguardable,
  Script,
  Value,
  Described
};
enum class Code : uint8_t { Model, Trusted, Unwatched, Output, Compiled };

// Called once, as the extension is imported.
void load();

// For a built-in function or method.
Purity purity_of(PyObject* function);
// For a class written in C, whose constructor and operators nothing reports.
Purity purity_of_class(PyTypeObject* native);
std::string name_of_builtin(PyObject* function);
py::object setting_behind(PyObject* function);
bool is_pure_script(PyObject* function);
// The state of an object whose holder is `Described`.
py::object describe(PyObject* object);
// Whether calling it asks an abstract class about an instance, or about a class.
bool is_instance_test(PyObject* function);
bool is_subclass_test(PyObject* function);
// Asks again, for the tuple of an abstract class and a class.
py::object test_subclass(PyObject* pair);
// For an instance of a type written in C that polytrace has no code of its own for.
Holder holder_of(PyTypeObject* native);
Code kind_of_code(PyCodeObject* code, PyObject* globals);

// Whether a module of this name is part of Python, NumPy or PyTorch. Runs no Python code.
bool is_library(PyObject* module_name);
// A class whose data are not looked into.
bool is_library_class(PyTypeObject* type);
// A dict through which users change what trusted code does.
bool is_library_table(PyObject* object);
// An object that is not looked into.
bool is_opaque(PyObject* object);
bool is_logger(PyObject* object);
// An argument that is guarded as part of the model's state, not taken apart.
bool is_guarded_by_identity(PyObject* object);
bool is_partial(PyObject* object);
bool is_plain_base(PyTypeObject* native);

}  // namespace polytrace::python::policy
