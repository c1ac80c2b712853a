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
  // `source` is the line to blame for a fallback that has no line of its own.
  Report(std::string name, std::string source, bool strict)
      : name(std::move(name)), source_(std::move(source)), strict_(strict) {}

  // `entry` is null for a call that was followed down a path which has no graph yet.
  void replayed(CachedSpecialization* entry);
  void watched(const CacheUpdate& update, const std::string& cause);
  // Warns of the first of each kind. If strict, throws FallbackError unless the model has raised.
  void fell_back(trace::Refusal refusal);

  Stats stats(const Cache& cache) const;
  std::string explain(const Cache& cache, Plans& plans, bool prints_plans) const;

  const std::string name;

 private:
  struct Fallback {
    trace::Refusal refusal;
    int64_t count;
  };

  // Returns whether this is the first of its kind.
  bool count_fallback(const trace::Refusal& refusal);

  const std::string source_;
  const bool strict_;
  mutable std::mutex mutex_;
  Stats stats_;
  std::vector<Fallback> fallbacks_;
};

}  // namespace polytrace::runtime
