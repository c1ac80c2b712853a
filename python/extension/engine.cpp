#include "engine.h"

#include <algorithm>
#include <utility>

#include "orphans.h"
#include "python_call.h"

namespace polytrace::python {
namespace {

// Guarded by the GIL. Never destroyed, since an engine may outlive the statics.
std::vector<Engine*>& all_engines() {
  static auto* const engines = new std::vector<Engine*>();
  return *engines;
}

// Its Python object, which keeps it alive while other threads run.
py::object owner_of(Engine* engine) { return py::cast(engine, py::return_value_policy::reference); }

}  // namespace

Engine::Engine(py::object target, std::string name, std::string source,
               std::vector<std::string> parameters, Options options)
    : target(std::move(target)),
      parameters(std::move(parameters)),
      function(std::move(name), std::move(source), std::move(options)) {
  all_engines().push_back(this);
}

Engine::Engine(py::object target, std::string name, std::string source,
               std::vector<std::string> parameters, runtime::Function& whole)
    : target(std::move(target)),
      parameters(std::move(parameters)),
      function(std::move(name), std::move(source), whole),
      region(PyMethod_GET_SELF(this->target.ptr())) {
  all_engines().push_back(this);
}

Engine::~Engine() { std::erase(all_engines(), this); }

py::object Engine::call(const py::tuple& args, const py::dict& kwargs) {
  if (const auto held = regions) held->tidy();
  return make_call(*this, args, kwargs);
}

// A copy, since checking one can let another thread in.
std::vector<std::shared_ptr<Snapshot>> Engine::snapshots() const {
  std::vector<std::shared_ptr<Snapshot>> all = recent_;
  if (unbound_) all.push_back(unbound_);
  return all;
}

std::vector<std::shared_ptr<Snapshot>> Engine::snapshots_with_given_up() const {
  std::vector<std::shared_ptr<Snapshot>> all = snapshots();
  if (given_up_) all.push_back(given_up_);
  return all;
}

std::shared_ptr<Snapshot> Engine::find_snapshot(std::string* change) {
  free_weak_targets();
  for (const auto& snapshot : snapshots()) {
    if (snapshot->is_spent()) {
      drop(snapshot);
    } else if (const auto label = snapshot->first_change()) {
      if (change != nullptr && change->empty()) *change = label->text();
    } else {
      const auto place = std::ranges::find(recent_, snapshot);
      if (place != recent_.end()) std::rotate(recent_.begin(), place, place + 1);
      free_replaced(snapshot.get());
      return snapshot;
    }
  }
  free_replaced(nullptr);
  return nullptr;
}

std::shared_ptr<Snapshot> Engine::take_snapshot() {
  auto snapshot = std::make_shared<Snapshot>(target.ptr(), region);
  for (const auto& other : snapshots()) {
    if (other->slots.have_left()) function.drop_captures(other->id);
  }
  const auto replaced = std::exchange(unbound_, snapshot);
  const auto outdated = std::exchange(given_up_, nullptr);
  // The model's other methods and wrapped parts may not be called again.
  std::vector<py::object> relatives;
  for (Engine* engine : all_engines()) {
    if (engine != this && snapshot->contains(engine->target.ptr()))
      relatives.push_back(owner_of(engine));
  }
  for (const py::object& relative : relatives)
    relative.cast<Engine&>().free_replaced(snapshot.get());
  return snapshot;
}

void Engine::free_replaced(const Snapshot* current) {
  for (const auto& snapshot : snapshots_with_given_up()) {
    if (snapshot.get() == current || snapshot->is_anchored_beside(current)) continue;
    if (auto anchors = free_orphans(snapshot->checks.displaced(), *snapshot, current))
      snapshot->anchor_beside(current, std::move(*anchors));
  }
}

void Engine::free_weak_targets() {
  bool has_freed = false;
  for (const auto& snapshot : snapshots_with_given_up()) {
    if (snapshot->are_weak_targets_anchored()) continue;
    auto anchors = free_orphans(snapshot->weak_targets(), *snapshot, nullptr);
    has_freed |= !anchors;
    if (anchors) snapshot->anchor_weak_targets(std::move(*anchors));
  }
  // The user's own collection could not free a target that is part of a cycle.
  if (has_freed) py::module_::import("gc").attr("collect")();
}

std::optional<std::vector<Snapshot::Anchor>> Engine::free_orphans(
    std::span<PyObject* const> objects, const Snapshot& snapshot, const Snapshot* current) {
  std::optional<std::vector<Snapshot::Anchor>> anchors(std::in_place);
  if (objects.empty()) return anchors;
  std::vector<std::shared_ptr<Snapshot>> all;
  std::vector<Engine*> owners;
  for (Engine* engine : all_engines()) {
    for (auto& held : engine->snapshots_with_given_up()) {
      all.push_back(std::move(held));
      owners.push_back(engine);
    }
  }
  const Orphans orphans(objects, current, all);
  anchors =
      orphans.are_kept_by(snapshot) ? std::nullopt : std::optional(orphans.anchors_in(snapshot));
  std::vector<std::pair<py::object, std::shared_ptr<Snapshot>>> useless;
  for (size_t i = 0; i < all.size(); ++i) {
    if (orphans.are_kept_by(*all[i])) useless.emplace_back(owner_of(owners[i]), all[i]);
  }
  for (const auto& [owner, held] : useless) owner.cast<Engine&>().drop(held);
  return anchors;
}

void Engine::keep(const std::shared_ptr<Snapshot>& snapshot) {
  if (unbound_ == snapshot) unbound_ = nullptr;
  if (std::ranges::find(recent_, snapshot) != recent_.end()) return;
  recent_.insert(recent_.begin(), snapshot);
  if (recent_.size() > runtime::limits::kStates) drop(std::shared_ptr(recent_.back()));
}

void Engine::drop(const std::shared_ptr<Snapshot>& snapshot) {
  std::erase(recent_, snapshot);
  if (unbound_ == snapshot) unbound_ = nullptr;
  if (given_up_ == snapshot) given_up_ = nullptr;
  function.forget(snapshot->id);
}

void Engine::give_up(const std::shared_ptr<Snapshot>& snapshot) {
  // Dropping them would weaken the checks that a binding or another thread's call relies on.
  if (unbound_ != snapshot || snapshot.use_count() > 2) return;
  unbound_ = nullptr;
  snapshot->checks.drop_changed();
  const auto outdated = std::exchange(given_up_, snapshot);
}

bool Engine::edited_since_refusal() {
  const std::shared_ptr<Snapshot> snapshot = given_up_;
  return !snapshot || snapshot->checks.first_change();
}

void Engine::discount_changes() {
  if (given_up_.use_count() != 1) return;
  const std::shared_ptr<Snapshot> snapshot = given_up_;
  if (snapshot->checks.first_change() && snapshot.use_count() == 2) snapshot->checks.drop_changed();
}

int Engine::traverse(visitproc visit, void* arg) const {
  Py_VISIT(target.ptr());
  if (const int stop = regions ? regions->traverse(visit, arg) : 0) return stop;
  for (const auto& snapshot : recent_) {
    if (const int stop = snapshot->checks.traverse(visit, arg)) return stop;
  }
  for (const Snapshot* snapshot : {unbound_.get(), given_up_.get()}) {
    if (const int stop = snapshot == nullptr ? 0 : snapshot->checks.traverse(visit, arg))
      return stop;
  }
  return 0;
}

void Engine::release(bool all) {
  for (const auto& snapshot : snapshots()) {
    if (all || snapshot->checks.first_change()) {
      drop(snapshot);
    } else if (snapshot->slots.have_left()) {
      function.drop_captures(snapshot->id);
    }
  }
  if (const auto held = regions) held->release(all);
  if (all || edited_since_refusal()) std::exchange(given_up_, nullptr).reset();
}

void Engine::clear() {
  release(/*all=*/true);
  regions.reset();
  target = py::none();
}

}  // namespace polytrace::python
