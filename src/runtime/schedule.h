// Decides when a call that cannot be replayed is worth watching. Safe from many threads.
#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_set>

#include "runtime/keys.h"
#include "runtime/limits.h"
#include "runtime/lru.h"
#include "trace/refusal.h"

namespace polytrace::runtime {

// It keeps a history for each family of calls, which differ only in sizes and numbers.
class Schedule {
 public:
  bool is_waiting(const Keys& keys);
  // Whether its latest watched call was.
  bool was_refused(const Keys& keys);
  // Why this call should run unwatched, if it should.
  std::optional<trace::Refusal> skip(const Keys& keys, bool edited);
  // A watch would cost the regions a call, so it can wait while they are of use.
  void skipped(const Keys& keys, Regions regions);
  // Whether calls have not been coming again, and this one is new too.
  bool is_one_off(const Keys& keys);
  // False if this very call has filled in some state before, and did not settle.
  bool excuse_setup(const Keys& keys);
  // False while the value guards keep getting other answers than the time before.
  bool excuse_answers(const Keys& keys, std::string answers, bool has_missed);

  // Watching pauses after `patience` refusals at one line, or a few anywhere.
  void refused(const Keys& keys, const trace::Refusal& refusal,
               int patience = limits::kWatchesBeforeBackoff);
  // `cause` says why no binding fitted. A discovery is a recording or a new state.
  void bound(const Keys& keys, bool is_discovery, const std::string& cause);
  // For a loop that has been recorded anew. Until a call comes again, one turn's plan serves.
  void leave_to_regions(const Keys& keys);
  // The watched call was as good as a replay.
  void paid_off(const Keys& keys);
  void replayed(const Keys& keys);

 private:
  struct Backoff {
    int refusals = 0;
    int fruitless = 0;  // spent on bindings since the last replay
    int gap = 0;
    int wait = 0;
    int extension = 0;   // of this gap, for the regions
    bool woken = false;  // this gap has had its one early watch
    trace::Refusal refusal{};
    std::unordered_set<uint64_t> skipped;
    std::unordered_set<uint64_t> watched;

    void start();
    void pay_off();
  };
  struct History {
    Backoff backoff;
    int calls_without_replay = 0;
    int new_answers = 0;
    std::string answers;  // the latest
    std::unordered_set<uint64_t> one_offs;
    std::unordered_set<uint64_t> setups;
  };

  History& history_of(const Keys& keys);

  std::mutex mutex_;
  Lru<uint64_t, History> histories_{limits::kCallFamilies};
};

}  // namespace polytrace::runtime
