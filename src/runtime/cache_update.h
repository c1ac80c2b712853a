// Turns the tape of a watched call into a binding, confirming a graph or recording a new one.
#pragma once

#include <string>

#include "runtime/cache.h"
#include "runtime/keys.h"
#include "store/store.h"

namespace polytrace::runtime {

struct CacheUpdate {
  std::shared_ptr<CachedSpecialization> entry;
  std::shared_ptr<BranchSet> branch_set;
  std::shared_ptr<Derivation>
      derivation;         // the one that the call followed, unless it is left unbound
  bool recorded = false;  // as opposed to confirmed
  bool from_disk = false;
  bool new_guards = false;  // for a recorded graph, or as an alternative for a known one
};

struct Watched {
  Call& call;
  const Signature& signature;
  const Keys& keys;
  trace::Tape tape;
  Recipe recipe;
  std::optional<trace::Generalization> general;  // if the call itself had symbolic sizes
  bool is_one_off = false;                       // and so not worth a pass without data
};

// Also makes sure of guards that stand alone, for a new size or an export.
// `disk` may be null. Throws trace::Refused.
CacheUpdate update_cache(Cache& cache, store::Store* disk, const std::string& model,
                         Watched watched);

// For a call of a model whose state no one vouches for, at sizes that guards admit. Returns the
// specialization that it kept to. If there is none, what was known of the state is dropped.
std::shared_ptr<CachedSpecialization> recheck(Cache& cache, Watched watched);

// Runs such a model's code without data, and says where it departs from the derivation's tape.
std::optional<trace::Refusal> repeat(const Derivation& derivation);

}  // namespace polytrace::runtime
