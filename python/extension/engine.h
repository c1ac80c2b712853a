// One wrapped Python callable: its runtime function and its recent snapshots.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "regions.h"
#include "runtime/function.h"
#include "snapshot.h"

namespace polytrace::python {

// Every method needs the GIL, which also guards the snapshots.
class Engine {
 public:
  Engine(py::object target, std::string name, std::string source,
         std::vector<std::string> parameters, Options options);
  // For a region of `whole`. The target is a method of the region's module.
  Engine(py::object target, std::string name, std::string source,
         std::vector<std::string> parameters, runtime::Function& whole);
  ~Engine();
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;

  py::object call(const py::tuple& args, const py::dict& kwargs);

  // A snapshot that still holds, or null. Otherwise `change` says what changed in the latest.
  std::shared_ptr<Snapshot> find_snapshot(std::string* change = nullptr);
  std::shared_ptr<Snapshot> take_snapshot();
  // From now on it stays among the recent ones.
  void keep(const std::shared_ptr<Snapshot>& snapshot);
  // The model changed it, so nothing can be bound to it. What the model left alone still tells
  // when the user has edited the model.
  void give_up(const std::shared_ptr<Snapshot>& snapshot);
  bool edited_since_refusal();
  // After a call that was not watched: what has changed meanwhile is the model's doing too.
  void discount_changes();
  // Lets go of the snapshots that no longer hold, or of all, and so of the tensors that they keep.
  // One whose weights have only moved stays, since offloading brings them back.
  void release(bool all);

  // For the garbage collector.
  int traverse(visitproc visit, void* arg) const;
  void clear();

  py::object target;
  const std::vector<std::string> parameters;
  runtime::Function function;
  PyObject* const region = nullptr;  // its module, if this is one
  std::shared_ptr<Regions> regions;  // null for a function and for a region

 private:
  std::vector<std::shared_ptr<Snapshot>> snapshots() const;
  std::vector<std::shared_ptr<Snapshot>> snapshots_with_given_up() const;
  void drop(const std::shared_ptr<Snapshot>& snapshot);
  // Drops the snapshots that can never hold again, since what they expect is gone but for them.
  // `current` is one that holds, or null.
  void free_replaced(const Snapshot* current);
  // Lets die what the model refers to weakly and the user has let go of.
  void free_weak_targets();
  // Drops the snapshots, of any engine, that alone keep what `objects` lead to. If that leaves
  // `snapshot`, gives what keeps its own objects in use.
  static std::optional<std::vector<Snapshot::Anchor>> free_orphans(
      std::span<PyObject* const> objects, const Snapshot& snapshot, const Snapshot* current);

  std::vector<std::shared_ptr<Snapshot>> recent_;  // the most recently used first
  std::shared_ptr<Snapshot> unbound_;              // the latest one that nothing depends on
  std::shared_ptr<Snapshot> given_up_;
};

}  // namespace polytrace::python
