// Makes symbolic sizes pass for the plain numbers that the model had in its real run.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>

#include <optional>
#include <span>
#include <string>

#include "interrupts.h"
#include "objects.h"
#include "trace/refusal.h"

namespace polytrace::python {

// A `torch.SymInt` turns arithmetic and branches into guards, but no method of its own answers
// `type(size)`, `isinstance(size, int)` or `(h > w) is True`. While this lives, those get a plain
// number's answer on this thread, except inside PyTorch's own code for symbolic numbers.
class SizeDisguise {
 public:
  // Sets `failure` if the model may have told the difference all the same.
  SizeDisguise(std::span<const at::Tensor> stand_ins, std::optional<trace::Refusal>& failure,
               PendingInterrupt& interrupt);
  ~SizeDisguise();
  SizeDisguise(const SizeDisguise&) = delete;
  SizeDisguise& operator=(const SizeDisguise&) = delete;

  // The one that the model has used last, or null. If it fails, that is the likeliest cause.
  const py::object& latest_size() const { return latest_; }
  // Has the next pass try it as a plain number.
  static void want_plain(const py::object& size, const std::string& source);

 private:
  struct Hooks;

  void on_return(PyFrameObject* frame, bool raised);
  void check_identities(PyFrameObject* frame);
  void fail(const std::string& line, const std::string& cause);

  std::optional<trace::Refusal>& failure_;
  PendingInterrupt& interrupt_;
  bool is_symbolic_;
  py::object latest_;
  Py_tracefunc outer_hook_;
  py::object outer_hook_argument_;
  const PyFrameObject* in_pytorch_ = nullptr;  // the outermost frame that sees the real types
  // Each code object, and its comparisons by identity or null.
  ska::flat_hash_map<const PyObject*, std::pair<py::object, py::object>> identities_;
};

}  // namespace polytrace::python
