// Serves one call without the model's code, if the cache can.
#pragma once

#include "runtime/cache.h"
#include "runtime/following.h"
#include "runtime/keys.h"

namespace polytrace::runtime {

class Replayer {
 public:
  Replayer(Cache& cache, Plans& plans, Following& following, Call& call, const Signature& signature,
           const Keys& keys)
      : cache_(cache),
        plans_(plans),
        following_(following),
        call_(call),
        signature_(signature),
        keys_(keys) {}

  // Each returns whether it has served the call.
  bool from_binding();
  bool on_guards();

  std::shared_ptr<CachedSpecialization> entry;
  Recipe recipe;
  std::vector<c10::IValue> outputs;
  replay::Journal journal;
  c10::ScalarType coarsest_type = at::kFloat;
  bool found_weights_moved = false;
  bool got_other_answer = false;

 private:
  trace::Tape retape(const Derivation& derivation, std::span<const int64_t> sizes);

  Cache& cache_;
  Plans& plans_;
  Following& following_;
  Call& call_;
  const Signature& signature_;
  const Keys& keys_;
};

}  // namespace polytrace::runtime
