#include "watch.h"

#include <c10/util/ScopeExit.h>
#include <frameobject.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "bytecode.h"
#include "detours.h"
#include "graph/hasher.h"
#include "taps.h"
#include "trace/interception.h"

namespace polytrace::python {
namespace {

using policy::Code;
using policy::Purity;
using trace::Interception;
using trace::Reason;

thread_local Watch* current = nullptr;

// A collection would run other objects' finalizers in the middle of the model. Guarded by the GIL.
int watches = 0;
bool collector_was_enabled = false;

// Both are borrowed: the frame keeps them alive.
PyCodeObject* code_of(PyFrameObject* frame) {
  PyCodeObject* code = PyFrame_GetCode(frame);
  Py_DECREF(code);
  return code;
}

// The modules among a starting frame's arguments and closure. Python 3.11 needs none of this: it
// takes no shortcuts under a hook, so the taps see all that is read from them.
std::vector<py::object> modules_given_to([[maybe_unused]] PyFrameObject* frame) {
  std::vector<py::object> modules;
#if PY_VERSION_HEX >= 0x030C0000
  const auto add = [&](PyObject* value) {
    if (PyModule_Check(value)) modules.push_back(borrow(value));
  };
  const auto look_at = [&](const py::object& names, Py_ssize_t count) {
    for (Py_ssize_t i = 0; i < std::min(count, PyTuple_GET_SIZE(names.ptr())); ++i) {
      const auto value = py::reinterpret_steal<py::object>(
          PyFrame_GetVar(frame, PyTuple_GET_ITEM(names.ptr(), i)));
      if (!value) {
        PyErr_Clear();  // it is unbound
      } else if (PyTuple_CheckExact(value.ptr()) || PyList_CheckExact(value.ptr()) ||
                 PyDict_CheckExact(value.ptr())) {
        constexpr Py_ssize_t kMostItems = 32;
        if (PyObject_Size(value.ptr()) > kMostItems) continue;
        for (const py::object& item : contents_of(value.ptr()).items) add(item.ptr());
      } else {
        add(value.ptr());
      }
    }
  };
  PyCodeObject* code = code_of(frame);
  look_at(checked(PyCode_GetVarnames(code)),
          code->co_argcount + code->co_kwonlyargcount +
              std::popcount(static_cast<unsigned>(code->co_flags & (CO_VARARGS | CO_VARKEYWORDS))));
  look_at(checked(PyCode_GetFreevars(code)), PY_SSIZE_T_MAX);
#endif
  return modules;
}

// pybind11 makes built-in functions even of an enum's operators and attributes.
bool is_method_of_a_value(PyObject* function, PyObject* first_argument) {
  PyObject* const self = PyCFunction_GET_SELF(function);
  if (first_argument == nullptr || self == nullptr || PyModule_Check(self)) return false;
  const policy::Holder holder = policy::holder_of(native_base(Py_TYPE(first_argument)));
  return holder == policy::Holder::Value || holder == policy::Holder::Script;
}

}  // namespace

Watch::Watch(Snapshot& snapshot, Findings& findings)
    : snapshot_(snapshot),
      findings_(findings),
      outer_hook_(PyThreadState_Get()->c_profilefunc),
      outer_hook_argument_(borrow(PyThreadState_Get()->c_profileobj)) {
  if (watches == 0) {
    collector_was_enabled = PyGC_Disable() != 0;
    taps::install({on_tapped_call, on_tapped_lookup, on_tapped_attribute});
  }
  ++watches;
  current = this;
  observe([&] {
    if (snapshot.region != nullptr && !taps::add_class(Py_TYPE(snapshot.region)))
      snapshot.add_attribute(nullptr);
  });
  set_profile_hook(on_event, nullptr, findings_.interrupt);
}

Watch::~Watch() {
  if (PyThreadState_Get()->c_profilefunc == on_event) {
    set_profile_hook(outer_hook_, outer_hook_argument_.ptr(), findings_.interrupt);
  } else if (!findings_.refusal) {
    findings_.refusal = {Reason::ForeignMode, "a profiler started during the call", {}};
  }
  current = nullptr;
  if (--watches > 0) return;
  taps::remove();
  if (collector_was_enabled) PyGC_Enable();
}

bool Watch::is_possible() { return PyThreadState_Get()->tracing == 0; }

template <class Step>
int Watch::observe(Step&& step) {
  try {
    try {
      step();
    } catch (const py::error_already_set& error) {
      if (is_interrupt(error)) throw;
      findings_.refusal = {Reason::InternalError, error.what(), {}};
    }
  } catch (py::error_already_set& interrupt) {
    snapshot_.abandon();
    findings_.refusal = snapshot_.refusal();
    findings_.interrupt.keep(interrupt);
    interrupt.restore();
    return -1;
  } catch (const std::exception& error) {
    findings_.refusal = {Reason::InternalError, error.what(), {}};
  }
  if (findings_.refusal) Interception::abandon();
  return 0;
}

int Watch::on_event(PyObject* /*unused*/, PyFrameObject* frame, int event, PyObject* argument) {
  Watch* watch = current;
  if (watch == nullptr) return 0;
  return watch->observe([&] {
    watch->announced_ = nullptr;
    if (event == PyTrace_RETURN && frame == watch->unwatched_) {
      watch->unwatched_ = nullptr;
      Interception::resume();
      watch->snapshot_.catch_up_with_imports();
    }
    if (watch->findings_.refusal || Interception::hidden()) return;
    if (std::exchange(watch->awaits_address_, false))
      return watch->refuse(Reason::ImpureCall, "id");
    if (event == PyTrace_CALL) watch->on_call(frame);
    if (event == PyTrace_RETURN && argument != nullptr && PyModule_Check(argument))
      watch->on_module_returned(frame, argument);
    if (event == PyTrace_C_CALL) {
      watch->on_builtin(frame, argument, watch->kind_of(frame) == Code::Model);
      if (PyCFunction_Check(argument))
        watch->announced_ = reinterpret_cast<PyCFunctionObject*>(argument)->m_ml;
    }
  });
}

template <class Step>
int Watch::on_tap(Step&& step) {
  Watch* watch = current;
  if (watch == nullptr || watch->findings_.refusal || Interception::hidden()) return 0;
  PyThreadState* thread = PyThreadState_Get();
  PyFrameObject* frame = thread->tracing == 0 ? PyEval_GetFrame() : nullptr;
  if (frame == nullptr) return 0;
  PyThreadState_EnterTracing(thread);
  const auto leave = c10::make_scope_exit([&] { PyThreadState_LeaveTracing(thread); });
  return watch->observe([&] { step(*watch, frame); });
}

int Watch::on_tapped_call(PyObject* callee, PyObject* arguments) {
  return on_tap(
      [&](Watch& watch, PyFrameObject* frame) { watch.on_any_builtin(frame, callee, arguments); });
}

int Watch::on_tapped_lookup(PyObject* module, PyObject* name) {
  if (!PyUnicode_Check(name)) return 0;
  return on_tap([&](Watch& watch, PyFrameObject* frame) {
    watch.snapshot_.add_lookup(module, name, watch.kind_of(frame));
  });
}

int Watch::on_tapped_attribute(PyObject* instance, PyObject* name) {
  if (current == nullptr || instance != current->snapshot_.region || !PyUnicode_Check(name))
    return 0;
  return on_tap([&](Watch& watch, PyFrameObject* frame) { watch.on_attribute(frame, name); });
}

void Watch::on_attribute(PyFrameObject* frame, PyObject* name) {
  const std::string_view text = text_of(name);
  if (text == "__dict__" && text_of(code_of(frame)->co_qualname) == "Module.__getattr__" &&
      text_of(module_name_of(frame)) == "torch.nn.modules.module") {
    return;
  }
  const bool leads_to_all = text == "__dict__" || text == "__getattribute__" ||
                            text == "__getstate__" || text.starts_with("__reduce");
  snapshot_.add_attribute(leads_to_all ? nullptr : name);
}

// The address of what the snapshot keeps alive is the same in every call. A model's cache may be
// keyed by that of anything else.
void Watch::on_address_taken(PyFrameObject* frame, PyObject* object) {
  awaits_address_ = false;
  if (object != nullptr && snapshot_.slots.has(object)) snapshot_.add_root(object);
  if (kind_of(frame) != Code::Model || policy::is_library(module_name_of(frame))) return;
  if (!snapshot_.contains(object) || is_replaceable(object)) refuse(Reason::ImpureCall, "id");
}

Code Watch::kind_of(PyFrameObject* frame) const {
  const auto known = entered_.find(code_of(frame));
  return known == entered_.end() ? Code::Model : known->second.second;
}

void Watch::on_call(PyFrameObject* frame) {
  PyCodeObject* code = code_of(frame);
  PyObject* globals = globals_of(frame);
  auto known = entered_.find(code);
  if (known == entered_.end() || known->second.first != globals) {
    const Code kind = snapshot_.enter(code, globals);
    if (known == entered_.end() && kind == Code::Model) {
      graph::Hasher hasher;
      hasher.add(static_cast<uint64_t>(PyObject_Hash(reinterpret_cast<PyObject*>(code))));
      findings_.code_hash += hasher.digest();
    }
    known = entered_.insert_or_assign(code, std::pair(globals, kind)).first;
  }
  if (known->second.second == Code::Unwatched) {
    unwatched_ = frame;
    Interception::pause();
  } else if (known->second.second == Code::Output) {
    refuse(Reason::ImpureCall, "it logs or warns");
  } else if (known->second.second == Code::Compiled) {
    refuse(Reason::ForeignMode,
           "a part of the model is under torch.compile or a higher-order operator");
  } else if (known->second.second == Code::Model) {
    for (const py::object& module : modules_given_to(frame))
      snapshot_.add_module(module.ptr(), code, globals);
  }
}

// As `importlib.import_module` does.
void Watch::on_module_returned(PyFrameObject* frame, PyObject* module) {
  const auto back =
      py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  PyFrameObject* receiver = back ? reinterpret_cast<PyFrameObject*>(back.ptr()) : frame;
  snapshot_.add_module(module, code_of(receiver), globals_of(receiver));
}

void Watch::on_any_builtin(PyFrameObject* frame, PyObject* callee, PyObject* arguments) {
  const Py_ssize_t count = PyTuple_GET_SIZE(arguments);
  PyObject* const first = count > 0 ? PyTuple_GET_ITEM(arguments, 0) : nullptr;
  if (PyCFunction_Check(callee) && policy::purity_of(callee) == Purity::Address) {
    announced_ = nullptr;
    return on_address_taken(frame, first);
  }
  // Such as `object.__getattribute__`.
  if (first != nullptr && first == snapshot_.region && !PyCFunction_Check(callee))
    snapshot_.add_attribute(nullptr);
  if (count > 1) {
    PyObject* const second = PyTuple_GET_ITEM(arguments, 1);
    // `setattr`, `delattr`, `object.__getattribute__` and their kin.
    if (PyModule_Check(first) && PyUnicode_Check(second))
      snapshot_.add_lookup(first, second, kind_of(frame));
    if (policy::is_subclass_test(callee)) snapshot_.add_subclass_test(first, second);
    if (policy::is_instance_test(callee))
      snapshot_.add_subclass_test(first, as_object(Py_TYPE(second)));
  }
  const PyMethodDef* const announced = std::exchange(announced_, nullptr);
  py::object function = borrow(callee);
  if (Py_IS_TYPE(callee, &PyMethodDescr_Type)) {
    const auto* method = reinterpret_cast<PyMethodDescrObject*>(callee);
    if (method->d_method == announced || first == nullptr ||
        !PyObject_TypeCheck(first, PyDescr_TYPE(method))) {
      return;
    }
    function = checked(PyMethodDescr_Type.tp_descr_get(callee, first, as_object(Py_TYPE(first))));
  } else if (!PyCFunction_Check(callee)) {
    return;
  }
  const PyMethodDef* definition = reinterpret_cast<PyCFunctionObject*>(function.ptr())->m_ml;
  if (definition == announced || policy::purity_of(function.ptr()) == Purity::Pure) return;
  // C code imports by calling this, and the hook sees the import if anything is loaded.
  if (std::string_view(definition->ml_name) == "__import__") return;
  if (is_method_of_a_value(function.ptr(), first)) return;
  // Python's trusted code may be running what the model has handed it, as in `Counter(map(f, x))`.
  const std::string_view caller = text_of(module_name_of(frame));
  // An abstract class searches its subclasses so, and its answer is guarded.
  if (caller == "abc" && std::string_view(definition->ml_name) == "__subclasses__") return;
  on_builtin(frame, function.ptr(),
             kind_of(frame) == Code::Model ||
                 !(caller.starts_with("torch.") || caller.starts_with("polytrace.")));
}

void Watch::on_builtin(PyFrameObject* frame, PyObject* function, bool is_judged) {
  const Purity purity = policy::purity_of(function);
  if (purity == Purity::Pure) return;
  if (purity == Purity::ReadsValues) {
    if (Detours::can_guard(function)) return;
    return refuse(Reason::ReadsValues, policy::name_of_builtin(function));
  }
  if (!is_judged) return;
  if (purity == Purity::Setting) return snapshot_.add_setting(function);
  if (purity == Purity::Address) {
    awaits_address_ = !policy::is_library(module_name_of(frame));
    return;
  }
  refuse(Reason::ImpureCall, policy::name_of_builtin(function));
}

void Watch::refuse(Reason reason, std::string detail) {
  findings_.refusal = {reason, std::move(detail),
                       findings_.places.emplace_back(current_place()).line};
}

}  // namespace polytrace::python
