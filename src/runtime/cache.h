// What one wrapped function has learned, bounded and safe from many threads.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "graph/specialization.h"
#include "runtime/branch_set.h"
#include "runtime/call.h"
#include "runtime/limits.h"
#include "runtime/lru.h"
#include "runtime/plans.h"
#include "trace/generalization.h"

namespace polytrace::runtime {

// A graph under one set of guards, and its history in this process.
class CachedSpecialization {
 public:
  CachedSpecialization(graph::Specialization specialization, std::string origin);

  // Whether a pass without data has repeated this graph, entering exactly this code.
  bool was_generalized_with(uint64_t code) const;
  void note_generalized_with(uint64_t code);

  const graph::Specialization specialization;
  const uint64_t id;
  const uint64_t serial;     // rises with each that is made
  const std::string origin;  // why it had to be recorded
  std::atomic<int64_t> replays = 0;
  std::atomic<int64_t> confirmations = 0;
  std::atomic<bool> contradicted = false;

 private:
  mutable std::mutex mutex_;
  std::unordered_set<uint64_t> generalized_code_;
};

// Guards that stand alone: derived in this process, for one state and one set of other arguments.
struct Derivation {
  StateId state;
  std::string context;
  std::shared_ptr<CachedSpecialization> entry;
  trace::Tape tape;
  trace::Generalization general;
  Recipe recipe;
  Later call;
  std::atomic<bool> contradicted = false;
};

// One state and one concrete call, tied to the tape that a real run of it left.
class Binding {
 public:
  Binding(StateId state, std::shared_ptr<CachedSpecialization> entry, trace::Tape tape,
          Recipe recipe, std::shared_ptr<BranchSet> branch_set);

  // Whether the model's tensors still have the taped sizes, strides and types, and those that it
  // casts layer by layer have their memory to themselves.
  bool fits_weights() const;
  // Made on first use, since many calls never come again.
  std::shared_ptr<const replay::Executable> executable(Plans& plans);
  std::shared_ptr<const replay::Executable> executable_if_made() const;
  void drop_capture(Plans& plans);

  const StateId state;
  const std::shared_ptr<CachedSpecialization> entry;
  const Recipe recipe;
  const std::shared_ptr<BranchSet> branch_set;
  const std::string answers;
  // An earlier binding of the same call, whose value guards got other answers.
  std::shared_ptr<Binding> alternative;

 private:
  std::vector<ir::Value> weights_;
  std::vector<at::Tensor> cast_weights_;
  mutable std::mutex mutex_;
  std::shared_ptr<const trace::Tape> tape_;  // until the executable is made
  std::shared_ptr<const replay::Executable> executable_;
};

class Cache {
 public:
  std::shared_ptr<Binding> binding(const std::string& key);
  void bind(const std::string& key, std::shared_ptr<Binding> binding);
  void unbind(const std::string& key);
  // Null if it has none left.
  std::shared_ptr<Binding> latest_binding(const CachedSpecialization& entry) const;

  // The one that bindings share under `key`, or else a new one.
  std::shared_ptr<BranchSet> branch_set(const std::string& key, Call& call) const;
  // The most recently used first.
  std::vector<std::shared_ptr<BranchSet>> branch_sets(StateId state) const;

  // Those whose guards admit `sizes`, the most recently used first.
  std::vector<std::shared_ptr<Derivation>> derivations(const std::string& context,
                                                       std::span<const int64_t> sizes) const;
  // Keeps the earlier one if the same guards were derived before, and so its contradiction.
  void add(std::shared_ptr<Derivation> derivation);
  void touch(const Derivation& derivation);

  // The most recently used first.
  std::vector<std::shared_ptr<CachedSpecialization>> entries() const;
  // Returns the entry that is held under its id from now on, which may be an earlier one.
  std::shared_ptr<CachedSpecialization> add(std::shared_ptr<CachedSpecialization> entry);

  // Each graph_name once.
  std::vector<uint64_t> graph_hashes() const;

  void forget(StateId state);
  void drop_captures(StateId state, Plans& plans);
  // Drops the captured bindings whose weights have since moved or changed their type. Nothing else
  // tells a function or a C++ module that it has left the GPU, where its CUDA graphs remain.
  void forget_outdated();

 private:
  mutable std::mutex mutex_;
  Lru<std::string, Binding> bindings_{limits::kBindings};
  Lru<std::string, Derivation> derivations_{limits::kDerivations};
  Lru<uint64_t, CachedSpecialization> entries_{limits::kSpecializations};
};

}  // namespace polytrace::runtime
