// Turns the tape of a watched call into a binding, confirming a graph or recording a new one.
#pragma once

#include <string>

#include "runtime/cache.h"
#include "runtime/keys.h"
#include "store/store.h"

namespace polytrace::runtime {

struct Lesson {
  std::shared_ptr<Entry> entry;
  bool recorded = false;  // as opposed to confirmed
  bool from_disk = false;
};

struct Watched {
  Call& call;
  const Signature& signature;
  const Keys& keys;
  trace::Tape tape;
  Recipe recipe;
};

// With `for_guards_alone`, also makes sure of guards that can admit the next size unwatched.
// `disk` may be null. Throws trace::Refused.
Lesson learn(Cache& cache, store::Store* disk, const std::string& model, Watched watched,
             bool for_guards_alone);

}  // namespace polytrace::runtime
