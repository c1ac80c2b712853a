// Follows the Python side of a watched run through the profile hook and the taps.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <optional>
#include <string>
#include <vector>

#include "interrupts.h"
#include "place.h"
#include "snapshot.h"

namespace polytrace::python {

// What the hook found.
struct Findings {
  std::optional<trace::Refusal> refusal;
  std::vector<Place> places;  // at which the run was refused, by the hook or the recorder
  uint64_t code_hash = 0;
  PendingInterrupt interrupt;
};

// Active on this thread while it lives. The user's own profiler is put back afterwards.
class Watch {
 public:
  Watch(Snapshot& snapshot, Findings& findings);
  ~Watch();
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  // False inside a debugger's or a profiler's callback, where Python calls no hooks.
  static bool is_possible();

 private:
  static int on_event(PyObject* unused, PyFrameObject* frame, int event, PyObject* argument);
  static int on_tapped_call(PyObject* callee, PyObject* arguments);
  static int on_tapped_lookup(PyObject* module, PyObject* name);
  static int on_tapped_attribute(PyObject* instance, PyObject* name);
  // Runs `step` on this thread's watch, if the model's code is what is running.
  template <class Step>
  static int on_tap(Step&& step);
  // Returns 0, or -1 with an interrupt set. Any other error is a reason to refuse.
  template <class Step>
  int observe(Step&& step);

  void on_call(PyFrameObject* frame);
  void on_module_returned(PyFrameObject* frame, PyObject* module);
  void on_builtin(PyFrameObject* frame, PyObject* function, bool is_judged);
  void on_any_builtin(PyFrameObject* frame, PyObject* callee, PyObject* arguments);
  void on_attribute(PyFrameObject* frame, PyObject* name);
  void on_address_taken(PyFrameObject* frame, PyObject* object);
  policy::Code kind_of(PyFrameObject* frame) const;
  void refuse(trace::Reason reason, std::string detail);

  Snapshot& snapshot_;
  Findings& findings_;
  Py_tracefunc outer_hook_;
  py::object outer_hook_argument_;
  ska::flat_hash_map<const PyCodeObject*, std::pair<PyObject*, policy::Code>> entered_;
  const PyFrameObject* unwatched_ = nullptr;  // until it returns
  const PyMethodDef* announced_ = nullptr;    // by the hook, and about to pass the tap
  bool awaits_address_ = false;  // the hook has announced `id`, whose argument only the tap sees
};

}  // namespace polytrace::python
