// Turns the tape of a watched call into a binding, confirming a graph or recording a new one.
#pragma once

#include <string>

#include "runtime/cache.h"
#include "runtime/keys.h"

namespace polytrace::runtime {

struct Lesson {
  std::shared_ptr<Entry> entry;
  bool recorded;  // as opposed to confirmed
};

struct Watched {
  Call& call;
  const Signature& signature;
  const Keys& keys;
  trace::Tape tape;
  Recipe recipe;
};

// With `for_guards_alone`, also makes sure of guards that can admit the next size unwatched.
// Throws trace::Refused.
Lesson learn(Cache& cache, const std::string& model, Watched watched, bool for_guards_alone);

}  // namespace polytrace::runtime
