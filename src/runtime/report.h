// What happened to a wrapped function's calls: the counters, the log, and the account that users
// read. Safe from many threads.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "polytrace/options.h"
#include "runtime/cache_update.h"
#include "trace/refusal.h"

namespace polytrace::runtime {

class Report {
 public:
  enum class Tone : uint8_t { Silent, Warns, Strict };

  // `source` is the line to blame for a fallback that has no line of its own.
  Report(std::string name, std::string source, Tone tone)
      : name(std::move(name)), source_(std::move(source)), tone_(tone) {}

  // `entry` is null for a call that was followed down a path which has no graph yet.
  void replayed(CachedSpecialization* entry);
  // The update is empty if the model has set itself up.
  void watched(const CacheUpdate& update, const std::string& cause);
  // Warns of the first of each kind. If strict, throws FallbackError unless the model has raised.
  void fell_back(trace::Refusal refusal, Regions regions = Regions::None);

  bool is_strict() const { return tone_ == Tone::Strict; }
  // The calls that regions have served, which are not among the fallbacks.
  int64_t partial() const;
  // That of the latest call, unless it was replayed or bound.
  std::optional<trace::Refusal> latest_refusal() const;
  Stats stats(const Cache& cache) const;
  std::string explain(const Cache& cache, Plans& plans, bool prints_plans) const;

  const std::string name;

 private:
  struct Fallback {
    trace::Refusal refusal;
    int64_t count = 0;
    int64_t partial = 0;
  };

  // Returns whether this is the first of its kind.
  bool count_fallback(const trace::Refusal& refusal, bool is_partial);

  const std::string source_;
  const Tone tone_;
  mutable std::mutex mutex_;
  Stats stats_;
  int64_t partial_ = 0;
  std::optional<trace::Refusal> latest_refusal_;
  std::vector<Fallback> fallbacks_;
};

}  // namespace polytrace::runtime
