// What happened to a wrapped function's calls, and the account of it that users read.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "polytrace/options.h"
#include "trace/refusal.h"

namespace polytrace::runtime {

class CachedSpecialization;

// The caller locks.
class Report {
 public:
  // Returns whether this is the first fallback of its kind.
  bool count_fallback(const trace::Refusal& refusal);
  std::string explain(const std::string& model,
                      std::span<const std::shared_ptr<CachedSpecialization>> entries) const;

  Stats stats;

 private:
  struct Fallback {
    trace::Refusal refusal;
    int64_t count;
  };

  std::vector<Fallback> fallbacks_;
};

}  // namespace polytrace::runtime
