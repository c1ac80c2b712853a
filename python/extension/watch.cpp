#include "watch.h"

#include <frameobject.h>

#include "bytecode.h"
#include "graph/hasher.h"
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

PyObject* globals_of(PyFrameObject* frame) { return checked(PyFrame_GetGlobals(frame)).ptr(); }

}  // namespace

std::string model_line() {
  std::string innermost;
  py::object at = borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  while (at) {
    auto* frame = reinterpret_cast<PyFrameObject*>(at.ptr());
    PyObject* module = PyDict_GetItemString(globals_of(frame), "__name__");
    const std::string_view name = text_of(module);
    if (name.starts_with("polytrace.")) break;
    std::string line = format_line(code_of(frame), PyFrame_GetLineNumber(frame));
    if (!policy::is_library(module)) return line;
    if (innermost.empty() || name.starts_with("torch.nn.modules.")) {
      if (name != "torch.nn.modules.module") innermost = std::move(line);
    }
    at = py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetBack(frame)));
  }
  return innermost;
}

Watch::Watch(Snapshot& snapshot, Findings& findings)
    : snapshot_(snapshot),
      findings_(findings),
      outer_hook_(PyThreadState_Get()->c_profilefunc),
      outer_hook_argument_(borrow(PyThreadState_Get()->c_profileobj)) {
  if (watches++ == 0) collector_was_enabled = PyGC_Disable() != 0;
  current = this;
  PyEval_SetProfile(on_event, nullptr);
}

Watch::~Watch() {
  if (PyThreadState_Get()->c_profilefunc == on_event) {
    PyEval_SetProfile(outer_hook_, outer_hook_argument_.ptr());
  } else if (!findings_.refusal) {
    findings_.refusal = {Reason::ForeignMode, "a profiler started during the call", {}};
  }
  current = nullptr;
  if (--watches == 0 && collector_was_enabled) PyGC_Enable();
}

bool Watch::is_possible() { return PyThreadState_Get()->tracing == 0; }

int Watch::on_event(PyObject* /*unused*/, PyFrameObject* frame, int event, PyObject* argument) {
  Watch* watch = current;
  if (watch == nullptr) return 0;
  try {
    if (event == PyTrace_RETURN && frame == watch->importing_) {
      watch->importing_ = nullptr;
      Interception::resume();
      watch->snapshot_.catch_up_with_imports();
    }
    if (watch->findings_.refusal) Interception::abandon();
    if (watch->findings_.refusal || Interception::hidden()) return 0;
    if (event == PyTrace_CALL) watch->on_call(frame);
    // As `importlib.import_module` does.
    if (event == PyTrace_RETURN && argument != nullptr && PyModule_Check(argument)) {
      watch->snapshot_.add_module(argument);
    }
    if (event == PyTrace_C_CALL) watch->on_builtin(frame, argument);
  } catch (py::error_already_set& error) {
    watch->findings_.refusal = {Reason::InternalError, error.what(), {}};
    if (error.matches(PyExc_Exception)) return 0;
    error.restore();  // Ctrl-C arrived while the policy was being asked
    return -1;
  } catch (const std::exception& error) {
    watch->findings_.refusal = {Reason::InternalError, error.what(), {}};
  }
  return 0;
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
  if (known->second.second == Code::Import) {
    importing_ = frame;
    Interception::pause();
  } else if (known->second.second == Code::Output) {
    refuse(Reason::ImpureCall, "it logs or warns");
  } else if (known->second.second == Code::Compiled) {
    refuse(Reason::ForeignMode,
           "a part of the model is under torch.compile or a higher-order operator");
  }
}

void Watch::on_builtin(PyFrameObject* frame, PyObject* function) {
  const Purity purity = policy::purity_of(function);
  if (purity == Purity::Pure) return;
  if (purity == Purity::ReadsValues) {
    return refuse(Reason::ReadsValues, policy::name_of_builtin(function));
  }
  const auto caller = entered_.find(code_of(frame));
  if (caller != entered_.end() && caller->second.second != Code::Model) return;
  if (purity == Purity::Setting) return snapshot_.add_setting(function);
  if (purity == Purity::Address &&
      policy::is_library(PyDict_GetItemString(globals_of(frame), "__name__"))) {
    return;
  }
  refuse(Reason::ImpureCall, policy::name_of_builtin(function));
}

void Watch::refuse(Reason reason, std::string detail) {
  findings_.refusal = {reason, std::move(detail), model_line()};
}

}  // namespace polytrace::python
