#include "engine.h"

#include <algorithm>
#include <utility>

#include "python_call.h"

namespace polytrace::python {

Engine::Engine(py::object target, std::string name, std::string source,
               std::vector<std::string> parameters, Options options)
    : target(std::move(target)),
      parameters(std::move(parameters)),
      function(std::move(name), std::move(source), std::move(options)) {}

py::object Engine::call(const py::tuple& args, const py::dict& kwargs) {
  return make_call(*this, args, kwargs);
}

// A copy, since checking one can let another thread in.
std::vector<std::shared_ptr<Snapshot>> Engine::snapshots() const {
  std::vector<std::shared_ptr<Snapshot>> all = recent_;
  if (unbound_) all.push_back(unbound_);
  return all;
}

std::shared_ptr<Snapshot> Engine::find_snapshot(std::string* change) {
  for (const auto& snapshot : snapshots()) {
    if (snapshot->is_bloated()) {
      drop(snapshot);
    } else if (const auto label = snapshot->checks.first_change()) {
      if (change != nullptr && change->empty()) *change = label->text();
    } else {
      const auto place = std::ranges::find(recent_, snapshot);
      if (place != recent_.end()) std::rotate(recent_.begin(), place, place + 1);
      return snapshot;
    }
  }
  return nullptr;
}

std::shared_ptr<Snapshot> Engine::take_snapshot() {
  auto snapshot = std::make_shared<Snapshot>(target.ptr());
  const auto replaced = std::exchange(unbound_, snapshot);
  const auto outdated = std::exchange(given_up_, nullptr);
  return snapshot;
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

int Engine::traverse(visitproc visit, void* arg) const {
  Py_VISIT(target.ptr());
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
    if (all || snapshot->checks.first_change()) drop(snapshot);
  }
  if (all || edited_since_refusal()) std::exchange(given_up_, nullptr).reset();
}

void Engine::clear() {
  release(/*all=*/true);
  target = py::none();
}

}  // namespace polytrace::python
