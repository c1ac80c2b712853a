// The way of a call: replay it, or watch it and learn, or run it eagerly and say why.
#pragma once

#include <mutex>
#include <string>

#include "polytrace/options.h"
#include "runtime/cache.h"
#include "runtime/cache_update.h"
#include "runtime/call.h"
#include "runtime/keys.h"
#include "runtime/report.h"
#include "runtime/schedule.h"
#include "store/store.h"

namespace polytrace::runtime {

// Whether POLYTRACE_DISABLE is set to something that means yes.
bool is_disabled();

// From now on every wrapped model in this process runs its plain code.
void step_aside();
// Whether a call made now must run the plain code: after step_aside, or inside another watch.
bool stands_aside();

// What came of watching a call: a update or a refusal.
struct WatchResult {
  std::optional<trace::Refusal> refusal;
  CacheUpdate update;
  std::vector<int64_t> sizes;

  // Whether the same call may fare better now that it has been made once.
  bool may_settle() const {
    return refusal && (refusal->reason == trace::Reason::ChangesState ||
                       refusal->reason == trace::Reason::UnsupportedArgument);
  }
};

class Function {
 public:
  // `source` is the line to blame for a fallback that has no line of its own.
  Function(std::string name, std::string source, Options options);

  // Leaves the result in `call`.
  void operator()(Call& call);
  // The same, but watches the model whatever is known of the call.
  WatchResult force_watch(Call& call);
  // For a model that must be watched at every new size: that is never held against it.
  void expect_many_sizes() { expects_many_sizes_ = true; }
  // One for each set of other arguments, that of the latest call first.
  auto branch_sets(StateId state) const { return cache_.branch_sets(state); }
  // Drops what depends on a snapshot that is going away.
  void forget(StateId state) { cache_.forget(state); }

  const std::string& name() const { return name_; }
  const Options& options() const { return options_; }
  Stats stats() const;
  std::vector<uint64_t> graph_hashes() const;
  std::string explain() const;

 private:
  struct Replayed {
    std::shared_ptr<CachedSpecialization> entry;
    Recipe recipe;
    std::vector<c10::IValue> outputs;
    replay::Journal journal;
  };

  bool replay_binding(Call& call, const Signature& signature, const Keys& keys, Replayed& replayed);
  bool replay_on_guards(Call& call, const Signature& signature, const Keys& keys,
                        Replayed& replayed);
  std::optional<trace::Refusal> reason_to_skip(Call& call, const Keys& keys);
  WatchResult watch(Call& call, bool state_is_new, bool on_request);
  void fall_back(Call& call, const trace::Refusal& refusal);
  void report_fallback(trace::Refusal refusal);
  void debug(std::string_view decision) const;

  const std::string name_;
  const std::string source_;
  const Options options_;
  bool expects_many_sizes_ = false;
  replay::CaptureCache graphs_{limits::kCudaGraphs, limits::kCudaGraphShareOfMemory};
  Cache cache_;
  std::unique_ptr<store::Store> disk_;
  mutable std::mutex mutex_;  // for the two below
  Schedule schedule_;
  Report report_;
};

}  // namespace polytrace::runtime
