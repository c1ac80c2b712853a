// Finds what a model has let go of, and only snapshots still keep alive.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <memory>
#include <span>
#include <vector>

#include "snapshot.h"

namespace polytrace::python {

// Counts references as the collector does, over the objects that `displaced` leads to. It runs no
// Python code, and its answers are good only until some does.
class Orphans {
 public:
  // `current` is a snapshot that holds, or null. `all` are those of the whole process.
  Orphans(std::span<PyObject* const> displaced, const Snapshot* current,
          std::span<const std::shared_ptr<Snapshot>> all);

  // Whether it keeps an orphan, which nobody could put back into the model.
  bool are_kept_by(const Snapshot& snapshot) const;
  // Those of its objects that others refer to, and through which the rest stay in use.
  std::vector<Snapshot::Anchor> anchors_in(const Snapshot& snapshot) const;

 private:
  struct Node {
    Py_ssize_t outside_references = 0;
    bool in_use = false;
  };

  void gather(std::span<PyObject* const> displaced, const Snapshot* current);
  void mark_those_in_use();

  ska::flat_hash_map<PyObject*, Node> nodes_;
  bool found_any_ = false;
};

}  // namespace polytrace::python
