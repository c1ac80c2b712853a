// The submodules of a wrapped module, which are replayed where a call of the whole cannot be.
//
// The model is not changed. A tap on each `forward` function sees its calls whichever hooks lie
// around it, and hands them to an engine of the submodule's own. Where that falls back in its turn,
// the taps of its children fire, so the largest clean subtrees are the ones that are replayed.
#pragma once

#include <c10/util/FunctionRef.h>

#include <memory>
#include <string>
#include <unordered_map>

#include "objects.h"
#include "runtime/function.h"

namespace polytrace::python {

// Set as the extension is imported.
inline py::handle verification_error;

// Every method needs the GIL.
class Regions {
 public:
  // With `includes_module`, its own `forward` is one, since hooks lie between the wrapper and that.
  Regions(py::object module, bool includes_module, runtime::Function& whole)
      : module_(std::move(module)), includes_module_(includes_module), whole_(whole) {}

  // No region is entered on this thread while it lives, unless `run` says so again.
  class Suspension {
   public:
    Suspension();
    ~Suspension();
    Suspension(const Suspension&) = delete;
    Suspension& operator=(const Suspension&) = delete;

   private:
    friend Regions;
    struct Scope;
    Scope* outer_;
  };

  // Whether replaying this tape of a module's would save more than it costs.
  static bool is_worthwhile(PyObject* module, const trace::Tape& tape);
  // Below the region `within`, or with null below the whole.
  bool has_any(PyObject* within) const;
  // Runs the model's code, that of the whole or of the region `within`.
  runtime::Regions run(PyObject* within, c10::function_ref<void()> code);
  // Lets go of the submodules that the model has let go of, and of all once none is needed.
  void tidy();
  void release(bool all);

  PyObject* module() const { return module_.ptr(); }
  std::vector<uint64_t> graph_hashes() const;
  std::string explain(bool plans) const;
  int traverse(visitproc visit, void* arg) const;

 private:
  struct Region {
    py::object module;
    py::object forward;
    py::object engine;  // from its first call on
    uint64_t seen = 0;
    int64_t too_small_at = -1;  // the elements of its arguments
    int fallbacks = 0;          // in a row
    int rest = 0;               // calls that are passed on unchecked
  };

  static PyObject* on_call(PyObject* function, PyObject* const* arguments, size_t count,
                           PyObject* names);
  uint64_t digest_of_references() const;
  void find_members();
  bool add_members(PyObject* module);
  py::object enter(Region& region, const py::tuple& args, const py::dict& kwargs, int64_t size);

  const py::object module_;
  const bool includes_module_;
  runtime::Function& whole_;
  std::unordered_map<PyObject*, std::shared_ptr<Region>> members_;
  uint64_t searches_ = 0;
  int idle_calls_ = 0;
  int calls_since_search_ = 0;
  uint64_t references_at_search_ = 0;
};

}  // namespace polytrace::python
