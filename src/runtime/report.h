// What happened to a wrapped function's calls: the counters and the log. Safe from many threads.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <string>

#include "polytrace/options.h"
#include "runtime/cache_update.h"
#include "store/ledger.h"
#include "trace/refusal.h"

namespace polytrace::runtime {

class Report {
 public:
  // A region's time goes to the ledger of the whole, but its calls do not count there.
  enum class Role : uint8_t { Region, Whole, StrictWhole };

  // Times one call, less the calls that are timed inside it. The time goes to what is reported
  // meanwhile, or else to the cause of the latest call.
  class Stopwatch {
   public:
    explicit Stopwatch(const Report& report);
    ~Stopwatch();
    Stopwatch(const Stopwatch&) = delete;
    Stopwatch& operator=(const Stopwatch&) = delete;

   private:
    friend Report;
    using Clock = std::chrono::steady_clock;

    store::Ledger& ledger_;
    Stopwatch* const outer_;
    store::Ledger::Line line_;
    Clock::duration inside_{};
    const Clock::time_point start_ = Clock::now();
  };

  // `source` is the line to blame for a fallback that has no line of its own.
  Report(std::string name, std::string source, Role role, store::Ledger& ledger)
      : name(std::move(name)), source_(std::move(source)), role_(role), ledger_(ledger) {}

  // `entry` is null for a call that was followed down a path which has no graph yet.
  void replayed(CachedSpecialization* entry);
  // The update is empty if the model has set itself up.
  void watched(const CacheUpdate& update, const std::string& cause);
  // Warns of the first of each kind. If strict, throws FallbackError unless the model has raised.
  void fell_back(trace::Refusal refusal, Regions regions = Regions::None);

  bool is_strict() const { return role_ == Role::StrictWhole; }
  // The calls that regions have served, which are not among the fallbacks.
  int64_t partial() const { return ledger_.account().count(store::Outcome::Partial); }
  // That of the latest call, unless it was replayed or bound.
  std::optional<trace::Refusal> latest_refusal() const;
  Stats stats(const Cache& cache) const;
  std::string summary(bool full) const;

  const std::string name;

 private:
  // Its time stays with the call around it.
  static constexpr store::Ledger::Line kNoLine = store::Ledger::Line{-2};

  void conclude(store::Outcome outcome, store::Ledger::Line line,
                std::optional<trace::Refusal> refusal);

  const std::string source_;
  const Role role_;
  store::Ledger& ledger_;
  std::atomic<int64_t> disk_hits_ = 0;
  std::atomic<store::Ledger::Line> latest_line_ = kNoLine;
  mutable std::mutex mutex_;
  std::optional<trace::Refusal> latest_refusal_;
};

}  // namespace polytrace::runtime
