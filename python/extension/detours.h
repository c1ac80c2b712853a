// Stands in for two built-ins while a call is watched or repeated without data.
//
// `Tensor.tolist` reads data without an operation, so a small read of integers is made into a value
// guard. A memoized function is not watched: the tape is then that of the next call, which finds
// the result in the memo. A replay looks it up too if the memo is bounded, and so drops entries in
// the order of their use.
#pragma once

#include <unordered_map>
#include <vector>

#include "snapshot.h"

namespace polytrace::python {

// Each is a tuple of a memo, its arguments and its pairs of keywords, which a snapshot keeps.
using MemoUses = std::vector<PyObject*>;
void use_again(const MemoUses& uses);

// Active on this thread while it lives.
class Detours {
 public:
  // What the watched run leaves for the pass without data.
  struct Notes {
    std::vector<at::Tensor> values_read;
    bool filled_memo = false;
    bool has_memo_of_temporary = false;  // keyed by a tensor or a generator of this call's
  };
  enum class Pass : uint8_t { Watched, WithoutData };

  Detours(Snapshot& snapshot, Notes& notes, Pass pass);
  ~Detours();
  Detours(const Detours&) = delete;
  Detours& operator=(const Detours&) = delete;

  // For a built-in method that reads a tensor's values.
  static bool can_guard(PyObject* method);
  // Those of bounded memos in this thread's latest watched run, which must have had this snapshot.
  static const MemoUses& latest_memo_uses(const Snapshot& snapshot);
  // In the pass without data, as a frame starts. Throws if it is a memoized function's, whose
  // effects must not happen again.
  static void stop_at_miss();
  // Whether a memoized function would have run, though the watched run should have spared it that.
  bool missed_again() const { return missed_again_; }

 private:
  struct Hooks;

  py::object read_values(PyObject* tensor);
  bool holds_temporary(PyObject* key) const;
  py::object call_memo(PyObject* memo, PyObject* arguments, PyObject* keywords);
  void note_use(PyObject* memo, PyObject* arguments, PyObject* keywords);

  Snapshot& snapshot_;
  Notes& notes_;
  const Pass pass_;
  size_t reads_ = 0;
  bool missed_again_ = false;
  PyObject* memo_ = nullptr;                               // that is being called
  std::unordered_map<PyObject*, py::object> cache_infos_;  // the latest of each memo
};

}  // namespace polytrace::python
