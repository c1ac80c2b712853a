// The way of a call: replay it, or watch it and learn, or run it eagerly and say why.
#pragma once

#include <string>

#include "polytrace/options.h"
#include "runtime/cache.h"
#include "runtime/cache_update.h"
#include "runtime/call.h"
#include "runtime/following.h"
#include "runtime/keys.h"
#include "runtime/report.h"
#include "runtime/schedule.h"
#include "runtime/switches.h"
#include "runtime/watched_run.h"
#include "store/store.h"

namespace polytrace::runtime {

// What came of watching a call: an update of the cache, or a refusal.
struct WatchResult {
  std::optional<trace::Refusal> refusal;
  CacheUpdate update;
  std::vector<int64_t> sizes;
  bool was_followed = false;

  // Whether the same call may fare better now that it has been made once.
  bool may_settle() const {
    return refusal && (refusal->reason == trace::Reason::ChangesState ||
                       refusal->reason == trace::Reason::UnsupportedArgument);
  }
};

// What did a call's arithmetic.
enum class Service : uint8_t { Plan, Watch, Fallback };

class Function {
 public:
  // `source` is the line to blame for a fallback that has no line of its own.
  Function(std::string name, std::string source, Options options);
  // A region of `whole`, whose options, plans and ledger it shares. It is silent, and not strict.
  Function(std::string name, std::string source, Function& whole);

  // Leaves the result in `call`.
  Service operator()(Call& call);
  // The same, but watches the model whatever is known of the call.
  WatchResult force_watch(Call& call);
  // For a model that must be watched at every new size: that is never held against it.
  void expect_many_sizes() { expects_many_sizes_ = true; }
  // One for each set of other arguments, that of the latest call first.
  std::vector<std::shared_ptr<BranchSet>> branch_sets(StateId state) const;
  // For an export of a model whose state no one vouches for. It may have changed since it was
  // watched, and a tape cannot tell an argument from the same tensor captured.
  std::optional<trace::Refusal> forget_unless_repeatable(StateId state);
  // Drops what depends on a snapshot that is going away.
  void forget(StateId state) { cache_.forget(state); }
  // For a snapshot whose weights have left their device, and may come back.
  void drop_captures(StateId state) { cache_.drop_captures(state, shared_->plans); }

  const std::string& name() const { return report_.name; }
  const Options& options() const { return shared_->options; }
  const Report& report() const { return report_; }
  Stats stats() const { return report_.stats(cache_); }
  std::vector<uint64_t> graph_hashes() const { return cache_.graph_hashes(); }
  std::string explain(bool plans, bool full);
  std::string explain_graphs(bool plans);

 private:
  struct Identified;
  // What a function has in common with its regions.
  struct Shared {
    Shared(const std::string& name, Options given);

    const Options options;
    const std::unique_ptr<store::Store> disk;
    store::Ledger ledger;
    Plans plans{options};
  };

  // Empty unless the call is over.
  std::optional<Service> replay(Call& call, Identified& known);
  void recover(Call& call, const Keys& keys, replay::Journal& journal, const std::string& failure);
  std::optional<trace::Refusal> reason_to_skip(Call& call, const Keys& keys);
  WatchedRun::Manner manner_of_watching(Call& call, const ir::Inputs& inputs, const Keys& keys,
                                        bool on_request);
  WatchResult watch(Call& call, const Identified& known, bool on_request);
  WatchResult learn_from(WatchedRun& run, Call& call, const Signature& signature,
                         const Identified& known, bool on_request);
  void note_refusal(const trace::Refusal& refusal, WatchedRun& run, Call& call, const Keys& keys,
                    bool on_request);
  void run_model(c10::function_ref<void()> run);
  Regions fall_back(Call& call, const trace::Refusal& refusal);

  const std::shared_ptr<Shared> shared_;
  const bool is_region_ = false;
  bool expects_many_sizes_ = false;
  std::atomic<bool> needs_plain_sizes_ = false;
  std::atomic<bool> latest_is_unbound_ = false;
  Cache cache_;
  Schedule schedule_;
  Report report_;
  Following following_{options(), shared_->plans, shared_->disk.get(), report_.name};
};

}  // namespace polytrace::runtime
