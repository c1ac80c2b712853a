// Follows the Python side of a watched run through the profile hook.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <optional>
#include <string>

#include "snapshot.h"

namespace polytrace::python {

// The innermost running line that is not PyTorch's or Python's own, as "file.py:12".
std::string model_line();

// What the hook found.
struct Findings {
  std::optional<trace::Refusal> refusal;
  uint64_t code_hash = 0;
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
  void on_call(PyFrameObject* frame);
  void on_builtin(PyFrameObject* frame, PyObject* function);
  void refuse(trace::Reason reason, std::string detail);

  Snapshot& snapshot_;
  Findings& findings_;
  Py_tracefunc outer_hook_;
  py::object outer_hook_argument_;
  ska::flat_hash_map<const PyCodeObject*, std::pair<PyObject*, policy::Code>> entered_;
  const PyFrameObject* importing_ = nullptr;
};

}  // namespace polytrace::python
