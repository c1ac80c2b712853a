// The way of a call: replay it, or watch it and learn, or run it eagerly and say why.
#pragma once

#include <mutex>
#include <string>

#include "polytrace/options.h"
#include "runtime/cache.h"
#include "runtime/call.h"
#include "runtime/keys.h"
#include "runtime/report.h"
#include "runtime/schedule.h"
#include "store/store.h"

namespace polytrace::runtime {

// Whether POLYTRACE_DISABLE is set to something that means yes.
bool is_disabled();

class Function {
 public:
  // `source` is the line to blame for a fallback that has no line of its own.
  Function(std::string name, std::string source, Options options);

  // Leaves the result in `call`.
  void operator()(Call& call);
  // Drops what depends on a snapshot that is going away.
  void forget(StateId state) { cache_.forget(state); }

  const Options& options() const { return options_; }
  Stats stats() const;
  std::vector<uint64_t> graph_hashes() const;
  std::string explain() const;

 private:
  struct Replayed {
    std::shared_ptr<Entry> entry;
    Recipe recipe;
    std::vector<c10::IValue> outputs;
    replay::Journal journal;
  };

  bool replay_binding(Call& call, const Signature& signature, const Keys& keys, Replayed& replayed);
  bool replay_on_guards(Call& call, const Signature& signature, const Keys& keys,
                        Replayed& replayed);
  std::optional<trace::Refusal> reason_to_skip(Call& call, const Keys& keys);
  void watch(Call& call, bool state_is_new);
  void fall_back(Call& call, const trace::Refusal& refusal);
  void report_fallback(trace::Refusal refusal);
  void debug(std::string_view decision) const;

  const std::string name_;
  const std::string source_;
  const Options options_;
  Cache cache_;
  std::unique_ptr<store::Store> disk_;
  mutable std::mutex mutex_;  // for the two below
  Schedule schedule_;
  Report report_;
};

}  // namespace polytrace::runtime
