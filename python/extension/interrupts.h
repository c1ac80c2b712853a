// Errors that end a call wherever they strike: Ctrl-C, and whatever a signal handler raises.
#pragma once

#include <memory>
#include <vector>

#include "objects.h"

namespace polytrace::python {

// Called once, as the extension is imported.
void find_main_thread();
// Only this thread runs signal handlers. Needs no GIL.
bool on_main_thread();

// Whether the error says nothing about the code that it came out of.
bool is_interrupt(const py::error_already_set& error);

// Remembers a call's first interrupt, since code on its way out may swallow it.
class PendingInterrupt {
 public:
  void keep(const py::error_already_set& error);
  explicit operator bool() const { return static_cast<bool>(error_); }
  // Throws it, if there is one.
  void rethrow() const;

 private:
  py::object error_;
};

// Unlike `PyEval_SetProfile`, which gives up and drops an interrupt that strikes in an audit hook.
void set_profile_hook(Py_tracefunc hook, PyObject* argument, PendingInterrupt& interrupt) noexcept;

// Stands between the signals and their Python handlers while it lives, and keeps what they raise.
// For the pass without data, where PyTorch and polytrace both take errors for its failure.
class SignalRelay {
 public:
  explicit SignalRelay(PendingInterrupt& interrupt);
  ~SignalRelay();
  SignalRelay(const SignalRelay&) = delete;
  SignalRelay& operator=(const SignalRelay&) = delete;

  bool ran_a_handler() const { return shared_->ran; }

 private:
  // A handler may save the relay that it replaces, which then outlives this.
  struct Shared {
    PendingInterrupt* interrupt;
    bool ran = false;
  };
  struct Relayed {
    int number;
    py::object handler;
    py::object relay;
  };

  void replace(int number, const py::object& from, const py::object& to) noexcept;

  std::shared_ptr<Shared> shared_;
  std::vector<Relayed> relayed_;
};

}  // namespace polytrace::python
