// The half of a snapshot that follows code: its closure, its defaults and the names it uses.
#include <algorithm>
#include <array>
#include <utility>

#include "snapshot.h"

namespace polytrace::python {
namespace {

// Attributes of a tensor that change unseen and that no guard covers.
constexpr std::array<std::string_view, 4> kUnguardedAttributes{"_version", "grad", "_base",
                                                               "_cdata"};

// They lead to a module's whole namespace, to other tables or to the clock, where nothing reports
// what is read.
constexpr std::array<std::string_view, 4> kWaysOutOfSight{"__globals__", "__builtins__",
                                                          "__annotations__", "datetime64"};

// Through `super`, they get at a region's attributes unseen.
constexpr std::array<std::string_view, 3> kWaysRoundTheTap{"__getattribute__", "__setattr__",
                                                           "__delattr__"};

// They lead to the import system, and from there to the whole process.
bool is_import_machinery(PyObject* name) {
  const std::string_view text = text_of(name);
  return text == "__spec__" || text == "__loader__" || text == "__builtins__";
}

PyObject* name_of_namespace(PyObject* dict) { return PyDict_GetItemString(dict, "__name__"); }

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
  for (PyObject** field : {&function.func_dict, &function.func_name, &function.func_qualname,
                           &function.func_doc, &function.func_module})
    checks.add_field(field, label);
  if (function.func_dict != nullptr && seen_.insert(function.func_dict).second) {
    visit_dict(function.func_dict, label, nullptr);
  }
  auto* code = reinterpret_cast<PyCodeObject*>(checks.keep(borrow(function.func_code)));
  CodeRecord& record = code_[code];
  if (record.globals == nullptr) {
    record.functions.push_back(object);
  } else {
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
  for (PyObject* function : std::exchange(record.functions, {})) visit_closure(function);
  if (kind == policy::Code::Model) discover(code, globals);
  if (kind == policy::Code::Trusted) discover_in_library(code, globals);
  drain();
  return kind;
}

void Snapshot::discover(PyCodeObject* code, PyObject* globals) {
  entered_.push_back(code);
  const CodeNames names(code, globals);
  for (PyObject* name : names.globals) {
    PyObject* value = guard_name(globals, name);
    if (value == nullptr) value = guard_name(PyEval_GetBuiltins(), name);
    if (value == nullptr || !PyModule_Check(value)) continue;
    follow_module(value, names);
    if (std::ranges::count(names.handed_on, name) != 0) follow_library_everywhere(value);
  }
  if (!names.imports.empty()) {
    imports_.push_back({code, globals});
    resolve_imports(code, globals);
  }
  // Registering a class as a sequence or a mapping changes what it matches.
  if (names.matches_containers)
    add_setting(py::module_::import("abc").attr("get_cache_token").ptr());
  if (!names.picked_attributes.empty()) follow_any_module(names.picked_attributes);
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
    if (!is_library && !refusal_ &&
        std::ranges::find(kWaysOutOfSight, text_of(name)) != kWaysOutOfSight.end()) {
      refusal_ = {trace::Reason::UnguardableState, c10::str("what `", text_of(name), "` leads to"),
                  format_line(code, code->co_firstlineno)};
    }
    if (std::ranges::count(kWaysRoundTheTap, text_of(name)) != 0 ||
        (text_of(name) == "__dict__" && std::ranges::count(names.globals, "super", text_of) != 0)) {
      add_attribute(nullptr);
    }
    if (!attribute_name_set_.insert(name).second) continue;
    attribute_names_.push_back(name);
    for (size_t i = 0; i < open_modules_.size(); ++i) guard_if_present(open_modules_[i], name);
    for (PyObject* module : std::vector(open_libraries_)) guard_in_library(module, name);
  }
}

// Trusted code keeps caches of its own, so only what it calls is guarded, in case of a patch.
void Snapshot::discover_in_library(PyCodeObject* code, PyObject* globals) {
  const CodeNames names(code, globals);
  const auto guard = [&](PyObject* dict, PyObject* name) {
    PyObject* value = PyDict_GetItem(dict, name);
    if (value == nullptr) return value;
    if (PyCallable_Check(value) != 0 || PyModule_Check(value)) return guard_shallowly(dict, name);
    if (policy::is_library_table(value) && held_.insert(value).second)
      checks.add_dict(checks.keep(borrow(value)), {nullptr, name}, nullptr);
    return value;
  };
  for (PyObject* name : names.globals) {
    PyObject* value = guard(globals, name);
    if (value == nullptr) guard(PyEval_GetBuiltins(), name);
    if (value == nullptr || !PyModule_Check(value)) continue;
    for (PyObject* attribute : names.attributes) guard(PyModule_GetDict(value), attribute);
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
      if (PyModule_Check(module)) follow_module(module, names);
    }
  }
}

void Snapshot::catch_up_with_imports() {
  for (const Import& import : std::vector(imports_)) resolve_imports(import.code, import.globals);
  drain();
}

void Snapshot::add_module(PyObject* module, PyCodeObject* code, PyObject* globals) {
  reach_module(module, {});
  // It may have been imported by that name.
  PyObject* const modules = PyImport_GetModuleDict();
  PyObject* const name = name_of_namespace(PyModule_GetDict(module));
  if (name != nullptr && PyUnicode_CheckExact(name) && PyDict_GetItem(modules, name) == module)
    guard_shallowly(modules, interned(name).ptr());
  const auto record = code_.find(code);
  if (record == code_.end() || record->second.kind == policy::Code::Model)
    follow_module(module, CodeNames(code, globals));
  drain();
}

void Snapshot::add_lookup(PyObject* module, PyObject* name, policy::Code kind) {
  PyObject* const dict = PyModule_GetDict(module);
  const auto known = namespaces_.find(dict);
  const bool wants_all = text_of(name) == "__dict__";
  if (dict == nullptr ||
      (!wants_all && known != namespaces_.end() && known->second.names.count(name) != 0))
    return;
  if (policy::is_opaque(module) || is_import_machinery(name)) return;
  // The filters are a setting, guarded by value, and `catch_warnings` swaps the rest in and out.
  const std::string_view module_name = text_of(name_of_namespace(dict));
  if (module_name == "warnings" || module_name == "_py_warnings") return;
  if (kind != policy::Code::Model && policy::is_library(name_of_namespace(dict))) return;
  if (wants_all) {
    guard_namespace(dict);
  } else if (guard_name(dict, interned(name).ptr()) == nullptr) {
    guard_name(dict, interned(py::str("__getattr__").ptr()).ptr());
  }
  reach_module(module, {});
  drain();
}

void Snapshot::guard_namespace(PyObject* dict) {
  if (std::exchange(namespaces_[dict].is_whole, true)) return;
  const Label label{nullptr, checks.keep(borrow(name_of_namespace(dict)))};
  checks.add_dict(checks.keep(borrow(dict)), label, nullptr);
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &name, &value) != 0;) {
    if (PyModule_Check(value)) {
      reach_module(value, {nullptr, name});
    } else if (!is_import_machinery(name)) {
      reach(value, {nullptr, name});
    }
  }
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

PyObject* Snapshot::guard_shallowly(PyObject* dict, PyObject* name) {
  if (!namespaces_[dict].shallow_names.insert(name).second) return PyDict_GetItem(dict, name);
  PyObject* value = checks.add_name(dict, name);
  if (value == nullptr) return nullptr;
  auto* const type = reinterpret_cast<PyTypeObject*>(value);
  if (PyFunction_Check(value) ||
      (PyType_Check(value) && native_base(type) != type && policy::is_library_class(type))) {
    reach(value, {nullptr, name});
  }
  return value;
}

// From Python 3.12 on, a look-up that is spelled out may bypass the taps, so it is foreseen here.
void Snapshot::follow_any_module(const std::vector<PyObject*>& attributes) {
  for (const py::handle module : checked(PyDict_Values(PyImport_GetModuleDict()))) {
    if (!PyModule_CheckExact(module.ptr())) continue;
    PyObject* const dict = PyModule_GetDict(module.ptr());
    for (PyObject* name : attributes) {
      if (text_of(name).starts_with("__") || PyDict_GetItem(dict, name) == nullptr) continue;
      if (policy::is_library(name_of_namespace(dict))) {
        guard_shallowly(dict, name);
      } else {
        guard_name(dict, name);
      }
    }
  }
}

void Snapshot::follow_module(PyObject* module, const CodeNames& names) {
  std::vector<PyObject*> modules{module};
  for (size_t i = 0; i < modules.size(); ++i) {
    if (policy::is_opaque(modules[i])) continue;
    PyObject* dict = PyModule_GetDict(modules[i]);
    const bool is_library = policy::is_library(PyDict_GetItemString(dict, "__name__"));
    for (PyObject* name : names.attributes) {
      if (is_library && PyDict_GetItem(dict, name) == nullptr) continue;
      PyObject* value = guard_name(dict, name);
      if (value == nullptr || !PyModule_Check(value)) continue;
      if (std::ranges::count(modules, value) == 0) modules.push_back(value);
      if (std::ranges::count(names.handed_on, name) != 0) follow_library_everywhere(value);
    }
  }
}

void Snapshot::follow_library_everywhere(PyObject* module) {
  // Any other module is followed as soon as it is reached.
  if (contains(module) || std::ranges::count(open_libraries_, module) != 0) return;
  open_libraries_.push_back(module);
  for (PyObject* name : attribute_names_) guard_in_library(module, name);
}

void Snapshot::guard_in_library(PyObject* module, PyObject* name) {
  PyObject* const dict = PyModule_GetDict(module);
  if (text_of(name).starts_with("__") || PyDict_GetItem(dict, name) == nullptr) return;
  PyObject* const value = guard_shallowly(dict, name);
  if (PyModule_Check(value) && text_of(name_of_namespace(PyModule_GetDict(value)))
                                   .starts_with(text_of(name_of_namespace(dict)))) {
    follow_library_everywhere(value);
  }
}

void Snapshot::follow_module_everywhere(PyObject* module) {
  checks.add_field(reinterpret_cast<PyObject**>(&module->ob_type), {Py_TYPE(module), nullptr});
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
