// Decides when a call that cannot be replayed is worth watching. Safe from many threads.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>

#include "runtime/limits.h"
#include "runtime/lru.h"
#include "trace/refusal.h"

namespace polytrace::runtime {

// Calls of one `family` differ only in sizes and numbers. `exact` is a hash of the whole call and
// the model's state, or 0 when the state is a new one.
class Schedule {
 public:
  bool is_waiting(uint64_t family);
  // Whether its latest watched call was.
  bool was_refused(uint64_t family);
  // Why this call should run unwatched, if it should.
  std::optional<trace::Refusal> skip(uint64_t family, uint64_t exact, bool edited);

  void refused(uint64_t family, uint64_t exact, const trace::Refusal& refusal);
  // `cause` says why no binding fitted. A discovery is a recording or a new state.
  void bound(uint64_t family, bool is_discovery, const std::string& cause);
  void replayed(uint64_t family);

 private:
  struct History {
    int refusals = 0;
    int fruitless = 0;  // spent on bindings since the last replay
    int gap = 0;
    int wait = 0;
    bool woken = false;  // this gap has had its one early watch
    trace::Refusal refusal{};
    std::unordered_set<uint64_t> skipped;
    std::unordered_set<uint64_t> watched;

    void back_off();
  };

  History& history_of(uint64_t family);

  std::mutex mutex_;
  Lru<uint64_t, History> histories_{limits::kCallFamilies};
};

}  // namespace polytrace::runtime
