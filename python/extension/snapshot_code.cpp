// The half of a snapshot that follows code: its closure, its defaults and the names it uses.
#include <algorithm>
#include <array>
#include <utility>

#include "bytecode.h"
#include "snapshot.h"

namespace polytrace::python {
namespace {

// Attributes of a tensor that change unseen and that no guard covers.
constexpr std::array<std::string_view, 4> kUnguardedAttributes{"_version", "grad", "_base",
                                                               "_cdata"};

PyFunctionObject& function_in(PyObject* object) {
  return *reinterpret_cast<PyFunctionObject*>(object);
}

// The modules that importing `name` could mean, at any depth of a relative import.
std::vector<std::string> import_candidates(std::string_view name, PyObject* globals) {
  std::vector<std::string> candidates{std::string(name),
                                      std::string(name.substr(0, name.find('.')))};
  std::string_view package = text_of(PyDict_GetItemString(globals, "__package__"));
  while (!package.empty()) {
    candidates.push_back(std::string(package) + (name.empty() ? "" : ".") + std::string(name));
    const size_t dot = package.rfind('.');
    package = package.substr(0, dot == std::string_view::npos ? 0 : dot);
  }
  return candidates;
}

}  // namespace

// A class has hundreds of functions and a call enters few, so a closure waits for its code.
void Snapshot::visit_function(PyObject* object, Label label) {
  PyFunctionObject& function = function_in(object);
  checks.add_field(&function.func_dict, label);
  if (function.func_dict != nullptr && seen_.insert(function.func_dict).second) {
    visit_dict(function.func_dict, label, nullptr);
  }
  auto* code = reinterpret_cast<PyCodeObject*>(checks.keep(borrow(function.func_code)));
  CodeRecord& record = code_[code];
  if (record.globals == nullptr) {
    record.functions.push_back(object);
  } else if (record.kind == policy::Code::Model || function.func_closure != nullptr) {
    visit_closure(object);
  }
}

void Snapshot::visit_closure(PyObject* object) {
  PyFunctionObject& function = function_in(object);
  const Label label{nullptr, checks.keep(borrow(function.func_name))};
  checks.add_field(&function.func_code, label);
  for (PyObject** defaults : {&function.func_defaults, &function.func_kwdefaults}) {
    checks.add_field(defaults, label);
    reach(*defaults, label);
  }
  if (function.func_closure == nullptr) return;
  PyObject* names =
      checks.keep(checked(PyCode_GetFreevars(reinterpret_cast<PyCodeObject*>(function.func_code))));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(function.func_closure); ++i) {
    reach(PyTuple_GET_ITEM(function.func_closure, i), {nullptr, PyTuple_GET_ITEM(names, i)});
  }
}

policy::Code Snapshot::enter(PyCodeObject* code, PyObject* globals) {
  CodeRecord& record = code_[code];
  if (record.globals == globals) return record.kind;
  const policy::Code kind = policy::kind_of_code(code, globals);
  hold(reinterpret_cast<PyObject*>(code));
  hold(globals);
  record.kind = kind;
  record.globals = globals;
  // A library's decorator still holds the model's function in its closure.
  for (PyObject* function : std::exchange(record.functions, {})) {
    if (kind == policy::Code::Model || function_in(function).func_closure != nullptr) {
      visit_closure(function);
    }
  }
  if (kind == policy::Code::Model) discover(code, globals);
  drain();
  return kind;
}

void Snapshot::discover(PyCodeObject* code, PyObject* globals) {
  entered_.push_back(code);
  const CodeNames names(code, globals);
  for (PyObject* name : names.globals) {
    PyObject* value = guard_name(globals, name);
    if (value == nullptr) value = guard_name(PyEval_GetBuiltins(), name);
    if (value != nullptr && PyModule_Check(value)) follow_module(value, names.attributes);
  }
  if (!names.imports.empty()) {
    imports_.push_back({code, globals});
    resolve_imports(code, globals);
  }
  const bool is_library = policy::is_library(PyDict_GetItemString(globals, "__name__"));
  for (PyObject* name : names.attributes) {
    if (!is_library &&
        std::ranges::find(kUnguardedAttributes, text_of(name)) != kUnguardedAttributes.end()) {
      // `getattr(t, "_version")` has no line that uses the name, and "grad" is too common a string.
      const int line = line_using(code, name, /*or_reads=*/true);
      if ((line != 0 || text_of(name) == "_version") && !refusal_) {
        refusal_ = {trace::Reason::UnguardableState, c10::str("a tensor's `", text_of(name), "`"),
                    format_line(code, std::max(line, code->co_firstlineno))};
      }
    }
    if (!attribute_name_set_.insert(name).second) continue;
    attribute_names_.push_back(name);
    for (size_t i = 0; i < open_modules_.size(); ++i) guard_if_present(open_modules_[i], name);
  }
}

void Snapshot::resolve_imports(PyCodeObject* code, PyObject* globals) {
  const CodeNames names(code, globals);
  PyObject* modules = PyImport_GetModuleDict();
  for (PyObject* name : names.imports) {
    for (const std::string& candidate : import_candidates(text_of(name), globals)) {
      const py::object key = checked(PyUnicode_InternFromString(candidate.c_str()));
      if (PyDict_GetItem(modules, key.ptr()) == nullptr) continue;
      PyObject* module = guard_name(modules, key.ptr());
      if (PyModule_Check(module)) follow_module(module, names.attributes);
    }
  }
}

void Snapshot::catch_up_with_imports() {
  for (const Import& import : std::vector(imports_)) resolve_imports(import.code, import.globals);
  drain();
}

void Snapshot::add_module(PyObject* module) {
  reach_module(module, {});
  drain();
}

// The libraries' modules are large, and only the code that names one is taken to use it.
void Snapshot::reach_module(PyObject* module, Label label) {
  if (!PyModule_CheckExact(module) ||
      !policy::is_library(PyDict_GetItemString(PyModule_GetDict(module), "__name__"))) {
    reach(module, label);
  }
}

PyObject* Snapshot::guard_name(PyObject* dict, PyObject* name) {
  if (!namespaces_[dict].names.insert(name).second) return PyDict_GetItem(dict, name);
  PyObject* value = checks.add_name(dict, name);
  if (value != nullptr && PyModule_Check(value)) {
    reach_module(value, {nullptr, name});
  } else {
    reach(value, {nullptr, name});
  }
  return value;
}

void Snapshot::follow_module(PyObject* module, const std::vector<PyObject*>& attributes) {
  std::vector<PyObject*> modules{module};
  for (size_t i = 0; i < modules.size(); ++i) {
    if (policy::is_opaque(modules[i])) continue;
    PyObject* dict = PyModule_GetDict(modules[i]);
    const bool is_library = policy::is_library(PyDict_GetItemString(dict, "__name__"));
    for (PyObject* name : attributes) {
      if (is_library && PyDict_GetItem(dict, name) == nullptr) continue;
      PyObject* value = guard_name(dict, name);
      if (value != nullptr && PyModule_Check(value) &&
          std::ranges::find(modules, value) == modules.end()) {
        modules.push_back(value);
      }
    }
  }
}

void Snapshot::follow_module_everywhere(PyObject* module) {
  reach(as_object(Py_TYPE(module)), {});
  open_modules_.push_back(module);
  guard_if_present(module, checked(PyUnicode_InternFromString("__getattr__")).ptr());
  for (size_t i = 0; i < attribute_names_.size(); ++i)
    guard_if_present(module, attribute_names_[i]);
}

// A module of the user's may gain the attribute later, and that must show too.
void Snapshot::guard_if_present(PyObject* module, PyObject* name) {
  PyObject* dict = PyModule_GetDict(module);
  if (text_of(name) == "__dict__" || text_of(name) == "__builtins__") return;
  ModuleRecord& record = namespaces_[dict];
  if (!record.is_library)
    record.is_library = policy::is_library(PyDict_GetItemString(dict, "__name__"));
  if (!*record.is_library || PyDict_GetItem(dict, name) != nullptr) guard_name(dict, name);
}

std::string Snapshot::line_changing(const Label& label) const {
  if (label.name == nullptr || !PyUnicode_Check(label.name)) return {};
  for (const bool or_reads : {false, true}) {
    for (PyCodeObject* code : std::vector(entered_)) {
      if (const int line = line_using(code, label.name, or_reads)) return format_line(code, line);
    }
  }
  return {};
}

}  // namespace polytrace::python
