#include "interrupts.h"

#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include <algorithm>
#include <csignal>

#include "policy.h"
#include "trace/interception.h"

#if PY_VERSION_HEX >= 0x030D0000
// Still exported, but declared only in an internal header.
extern "C" PyAPI_FUNC(int) _PyEval_SetProfile(PyThreadState*, Py_tracefunc, PyObject*);
#endif

namespace polytrace::python {
namespace {

// At a step that one signal after another may interrupt.
constexpr int kAttempts = 8;

unsigned long main_thread = 0;
// Written in C, unlike their namesakes in `signal`, so no handler runs inside `get_handler`.
py::handle get_handler;
py::handle set_handler;

std::vector<std::pair<int, py::object>> python_handlers() {
  std::vector<std::pair<int, py::object>> handlers;
  for (int number = 1; number < NSIG; ++number) {
    py::object handler = get_handler(number);
    if (PyCallable_Check(handler.ptr()) != 0) handlers.emplace_back(number, std::move(handler));
  }
  return handlers;
}

bool starts_with_code(py::object handler, const py::object& code) {
  while (policy::is_partial(handler.ptr())) handler = handler.attr("func");
  PyObject* function = handler.ptr();
  if (PyMethod_Check(function)) function = PyMethod_GET_FUNCTION(function);
  if (!PyFunction_Check(function))
    function = _PyType_Lookup(Py_TYPE(function), py::str("__call__").ptr());
  return function != nullptr && PyFunction_Check(function) &&
         PyFunction_GET_CODE(function) == code.ptr();
}

// A handler is given the frame that it interrupts, which tells one that has uninstalled itself.
bool was_given_its_caller(const py::object& frame) {
  const py::object caller = frame.attr("f_back");
  if (caller.is_none() || (frame.attr("f_code").attr("co_flags").cast<int>() & CO_OPTIMIZED) == 0)
    return false;
  const auto is_caller = [&](PyObject* value) { return value == caller.ptr(); };
  for (const py::handle value : checked(PyMapping_Values(frame.attr("f_locals").ptr()))) {
    PyObject* const local = value.ptr();
    const Py_ssize_t packed = PyTuple_CheckExact(local) ? PyTuple_GET_SIZE(local) : 0;
    if (is_caller(packed > 0 ? PyTuple_GET_ITEM(local, packed - 1) : local)) return true;
  }
  return false;
}

}  // namespace

void find_main_thread() {
  const py::module_ signal = py::module_::import("_signal");
  get_handler = py::object(signal.attr("getsignal")).release();
  set_handler = py::object(signal.attr("signal")).release();
  main_thread =
      py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
}

bool on_main_thread() { return PyThread_get_thread_ident() == main_thread; }

bool is_interrupt(const py::error_already_set& error) {
  if (!error.matches(PyExc_Exception)) return true;
  if (!on_main_thread()) return false;
  const auto handlers = python_handlers();
  for (py::object at = error.trace(); at && !at.is_none(); at = at.attr("tb_next")) {
    const py::object frame = at.attr("tb_frame");
    const auto runs_here = [&](const auto& handler) {
      return starts_with_code(handler.second, frame.attr("f_code"));
    };
    if (std::ranges::any_of(handlers, runs_here) || was_given_its_caller(frame)) return true;
  }
  return false;
}

void PendingInterrupt::keep(const py::error_already_set& error) {
  if (error_) return;
  error_ = error.value();
  if (error.trace()) PyException_SetTraceback(error_.ptr(), error.trace().ptr());
}

void PendingInterrupt::rethrow() const {
  if (!error_) return;
  PyErr_Restore(Py_NewRef(as_object(Py_TYPE(error_.ptr()))), Py_NewRef(error_.ptr()),
                PyException_GetTraceback(error_.ptr()));
  throw py::error_already_set();
}

void set_profile_hook(Py_tracefunc hook, PyObject* argument, PendingInterrupt& interrupt) noexcept {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    if (_PyEval_SetProfile(PyThreadState_Get(), hook, argument) == 0) return;
    try {
      py::error_already_set error;
      if (!is_interrupt(error)) return error.discard_as_unraisable("setting polytrace's hook");
      interrupt.keep(error);
    } catch (const std::exception&) {
      return;
    }
  }
}

SignalRelay::SignalRelay(PendingInterrupt& interrupt)
    : shared_(std::make_shared<Shared>(Shared{&interrupt})) {
  if (!on_main_thread()) return;
  for (auto& [number, handler] : python_handlers()) {
    const auto relay = [shared = shared_, handler = handler](const py::args& arguments) {
      shared->ran = true;
      // The handler's tensors are real ones.
      trace::Interception::pause();
      const auto resume = c10::make_scope_exit([] { trace::Interception::resume(); });
      try {
        handler(*arguments);
      } catch (const py::error_already_set& error) {
        if (shared->interrupt != nullptr) shared->interrupt->keep(error);
        throw;
      }
    };
    relayed_.push_back({number, std::move(handler), py::cpp_function(relay)});
  }
  for (const Relayed& one : relayed_) replace(one.number, one.handler, one.relay);
}

SignalRelay::~SignalRelay() {
  for (const Relayed& one : relayed_) replace(one.number, one.relay, one.handler);
  shared_->interrupt = nullptr;
}

// Setting a handler first runs those that are due, which may raise or set one themselves.
void SignalRelay::replace(int number, const py::object& from, const py::object& to) noexcept {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    try {
      checked(PyErr_CheckSignals());
      if (!get_handler(number).is(from)) return;
      // Python would reset the flags, and displace a handler that C code has put over its own.
      struct sigaction action{};
      sigaction(number, nullptr, &action);
      const auto put_back = c10::make_scope_exit([&] { sigaction(number, &action, nullptr); });
      set_handler(number, to);
      return;
    } catch (const py::error_already_set& error) {
      // Python refuses a thread that it does not take for the main one.
      if (error.matches(PyExc_ValueError) && !error.trace()) return;
      shared_->interrupt->keep(error);
    } catch (const std::exception&) {
      return;
    }
  }
}

}  // namespace polytrace::python
