#include "runtime/function.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "backends/cpu/arena.h"
#include "distributed/gather.h"
#include "log/first_line.h"
#include "log/log.h"
#include "runtime/cache_update.h"
#include "runtime/verify.h"
#include "trace/recorder.h"
#include "trace/weight_casts.h"

namespace polytrace::runtime {
namespace {

using trace::Reason;
using trace::Refusal;

std::atomic<bool> steps_aside = false;

// Runs polytrace's own work. Whatever goes wrong in it becomes a reason to run eagerly.
template <class Work>
std::optional<Refusal> attempt(Call& call, Work&& work) {
  try {
    work();
    return std::nullopt;
  } catch (const trace::Refused& refused) {
    return refused.refusal;
  } catch (const std::exception& error) {
    call.note_error(error);
    return Refusal{Reason::InternalError, log::first_line(error.what()), {}};
  }
}

}  // namespace

bool is_disabled() {
  const char* setting = std::getenv("POLYTRACE_DISABLE");
  std::string value = setting == nullptr ? "" : setting;
  std::ranges::transform(value, value.begin(), [](unsigned char c) { return std::tolower(c); });
  return !value.empty() && value != "0" && value != "false" && value != "no" && value != "off";
}

void step_aside() { steps_aside = true; }
bool stands_aside() { return trace::Interception::active() || steps_aside; }

Function::Function(std::string name, std::string source, Options options)
    : name_(std::move(name)), source_(std::move(source)), options_(std::move(options)) {
  if (options_.exact && options_.precision != Precision::Full) {
    throw std::invalid_argument("exact keeps every bit of eager's result, which FP8 cannot");
  }
  const auto folder = options_.cache_dir ? options_.cache_dir : store::default_folder();
  if (folder && !folder->empty()) disk_ = std::make_unique<store::Store>(*folder);
}

void Function::operator()(Call& call) {
  if (stands_aside()) return call.run();

  const Signature* signature = nullptr;
  std::unique_ptr<Keys> keys;
  if (const auto refusal = attempt(call, [&] {
        if (auto mode = ir::foreign_mode()) throw trace::Refused(Reason::ForeignMode, *mode);
        signature = &call.identify();
        keys = std::make_unique<Keys>(*signature);
      })) {
    return fall_back(call, *refusal);
  }

  Replayed replayed;
  bool has_result = false;
  const int64_t exchanges = distributed::exchanges_begun();
  if (const auto failure = attempt(call, [&] {
        has_result = signature->state != kUnknownState &&
                     (replay_binding(call, *signature, *keys, replayed) ||
                      (!options_.confirm && replay_on_guards(call, *signature, *keys, replayed)));
        if (has_result && !options_.verify)
          call.deliver(replayed.recipe, std::move(replayed.outputs));
      })) {
    // Bad values fail here as they would in eager, so the model gets to raise its own error.
    replayed.journal.undo();
    if (distributed::exchanges_begun() != exchanges) {
      // The other ranks have gone on, so the call cannot start again.
      cache_.unbind(keys->binding);
      report_fallback({Reason::ModelRaised, {}, {}});
      throw std::runtime_error(failure->detail);
    }
    try {
      call.run();
    } catch (...) {
      report_fallback({Reason::ModelRaised, {}, {}});
      throw;
    }
    cache_.unbind(keys->binding);
    const Refusal refusal{Reason::InternalError, "its replay went wrong: " + failure->detail, {}};
    {
      const std::scoped_lock lock(mutex_);
      schedule_.refused(keys->family, keys->exact, refusal);
    }
    return report_fallback(refusal);
  }

  if (has_result) {
    ++replayed.entry->replays;
    {
      const std::scoped_lock lock(mutex_);
      ++report_.stats.replays;
      schedule_.replayed(keys->family);
    }
    debug("replayed");
    if (!options_.verify) return;
    return verify(call, replayed.recipe, std::move(replayed.outputs), replayed.journal, options_);
  }
  if (const auto refusal = reason_to_skip(call, *keys)) return fall_back(call, *refusal);
  watch(call, signature->state == kUnknownState, expects_many_sizes_);
}

WatchResult Function::force_watch(Call& call) {
  bool state_is_new = false;
  if (const auto refusal = attempt(call, [&] {
        if (auto mode = ir::foreign_mode()) throw trace::Refused(Reason::ForeignMode, *mode);
        state_is_new = call.identify().state == kUnknownState;
      })) {
    fall_back(call, *refusal);
    return {refusal};
  }
  return watch(call, state_is_new, /*on_request=*/true);
}

bool Function::replay_binding(Call& call, const Signature& signature, const Keys& keys,
                              Replayed& replayed) {
  for (auto binding = cache_.binding(keys.binding); binding; binding = binding->alternative) {
    if (!binding->fits_weights()) {
      cache_.forget(signature.state);
      return false;
    }
    try {
      call.detached([&] {
        const auto trim = c10::make_scope_exit([] { cpu::trim_arena(limits::kIdleArenaBytes); });
        replayed.outputs = binding->run(options_, graphs_, signature.inputs, replayed.journal);
      });
    } catch (const replay::OtherAnswer&) {
      replayed.journal.undo();
      continue;
    }
    replayed.entry = binding->entry;
    replayed.recipe = binding->recipe;
    return true;
  }
  return false;
}

// The first run at a new size takes the graph's operations as they stand, and tapes them. That
// tests the shape rules and gives eager's strides, from which the fast plan is made.
bool Function::replay_on_guards(Call& call, const Signature& signature, const Keys& keys,
                                Replayed& replayed) {
  const std::vector<int64_t> sizes = signature.inputs.sizes();
  for (const auto& derivation : cache_.derivations(keys.context, sizes)) {
    // This run may fail and be made again, which one rank of a sharded model cannot do alone.
    if (derivation->contradicted || distributed::communicates(derivation->tape) ||
        !std::ranges::all_of(trace::cast_weights(derivation->tape), trace::owns_memory)) {
      continue;
    }
    trace::Tape tape;
    const auto failure = attempt(call, [&] {
      call.detached([&] {
        const auto plan =
            replay::Plan::plain(instantiate(derivation->tape, derivation->general, sizes));
        trace::Recorder recorder(signature.inputs, call);
        replayed.outputs = plan.run(signature.inputs, replayed.journal, &recorder);
        tape = recorder.finish(replayed.outputs);
        if (!same_program(tape, plan.tape()) ||
            !matches_prediction(tape, derivation->general, sizes)) {
          throw replay::Diverged("a shape or a layout is not as foreseen");
        }
        // No model ran, so nothing was assigned to `.data`.
        for (size_t i = 0; i < tape.nodes.size(); ++i) {
          tape.nodes[i].casts_weight = plan.tape().nodes[i].casts_weight;
        }
      });
    });
    if (failure) {
      debug("the guards alone did not serve: " + failure->detail);
      replayed.journal.undo();
      continue;
    }
    cache_.touch(*derivation);
    replayed.entry = cache_.add(derivation->entry);
    replayed.recipe = derivation->recipe;
    const auto branch_set = cache_.branch_set(keys.branch_set, call);
    branch_set->add(derivation);
    cache_.bind(keys.binding,
                std::make_shared<Binding>(signature.state, replayed.entry, std::move(tape),
                                          replayed.recipe, branch_set));
    return true;
  }
  return false;
}

std::optional<Refusal> Function::reason_to_skip(Call& call, const Keys& keys) {
  std::unique_lock lock(mutex_);
  if (options_.strict || !schedule_.is_waiting(keys.family)) return std::nullopt;
  lock.unlock();
  const bool edited = call.edited_since_refusal();
  lock.lock();
  return schedule_.skip(keys.family, keys.exact, edited);
}

WatchResult Function::watch(Call& call, bool state_is_new, bool on_request) {
  const Signature* signature = nullptr;
  std::unique_ptr<Keys> keys;
  std::unique_ptr<trace::Recorder> recorder;
  if (const auto refusal = attempt(call, [&] {
        signature = &call.prepare_to_watch();
        keys = std::make_unique<Keys>(*signature);
        recorder = std::make_unique<trace::Recorder>(signature->inputs, call);
      })) {
    fall_back(call, *refusal);
    return {refusal};
  }

  // The model is about to allocate as eager does, on top of whatever the arena holds.
  cpu::trim_arena(limits::kArenaBytesWhileWatching);
  const int64_t exchanges = distributed::exchanges_begun();
  // Nothing tells a function or a C++ module that it has left the GPU, where its graphs remain.
  if (state_is_new && options_.fast_cuda) cache_.forget_outdated();
  try {
    const trace::Interception interception(*recorder);
    call.run_watched();
  } catch (...) {
    report_fallback({Reason::ModelRaised, {}, {}});
    throw;
  }

  CacheUpdate update{};
  if (const auto refusal = attempt(call, [&] {
        call.check_purity(recorder->refusal());
        if (options_.verify && distributed::exchanges_begun() != exchanges) {
          throw trace::Refused(Reason::UnsupportedOperation,
                               "verify would run a sharded model twice on this rank alone");
        }
        Outcome outcome = call.outcome(/*to_keep=*/true);
        update = update_cache(cache_, disk_.get(), name_,
                              {call, *signature, *keys, recorder->finish(outcome.outputs),
                               std::move(outcome.recipe)});
        call.keep_state();
      })) {
    {
      const std::scoped_lock lock(mutex_);
      schedule_.refused(keys->family, keys->exact, *refusal);
    }
    report_fallback(*refusal);
    return {refusal};
  }

  std::string cause = "its sizes or numbers are new";
  if (state_is_new) cause = call.describe_state_change();
  if (update.recorded || update.from_disk) cause = update.entry->origin;
  if (!update.recorded) ++update.entry->confirmations;
  debug((update.recorded ? "recorded because " : "confirmed because ") + cause);
  const std::scoped_lock lock(mutex_);
  ++(update.recorded ? report_.stats.recordings : report_.stats.confirmations);
  report_.stats.disk_hits += static_cast<int>(update.from_disk);
  schedule_.bound(keys->family, update.recorded || state_is_new ? limits::kCostOfDiscovery : 1,
                  "the last time because " + cause);
  if (on_request) schedule_.replayed(keys->family);
  return {std::nullopt, update, signature->inputs.sizes()};
}

void Function::fall_back(Call& call, const Refusal& refusal) {
  report_fallback(refusal);
  call.run();
}

void Function::report_fallback(Refusal refusal) {
  if (refusal.source.empty()) refusal.source = source_;
  std::unique_lock lock(mutex_);
  const bool first = report_.count_fallback(refusal);
  lock.unlock();
  const bool has_own_error = refusal.reason == Reason::ModelRaised;
  if (options_.strict && !has_own_error) {
    throw FallbackError(name_ + " cannot be replayed because " + refusal.text());
  }
  if (first && !has_own_error) {
    log::warn(name_ + " runs eagerly because " + refusal.text());
  } else if (log::debugging()) {
    debug("ran eagerly because " + refusal.text());
  }
}

void Function::debug(std::string_view decision) const {
  if (log::debugging()) log::debug(c10::str(name_, ": ", decision));
}

std::vector<uint64_t> Function::graph_hashes() const {
  std::vector<uint64_t> hashes;
  for (const auto& entry : cache_.entries()) hashes.push_back(entry->specialization.graph_hash);
  std::ranges::sort(hashes);
  hashes.erase(std::unique(hashes.begin(), hashes.end()), hashes.end());
  return hashes;
}

Stats Function::stats() const {
  const int64_t graphs = std::ssize(graph_hashes());
  const std::scoped_lock lock(mutex_);
  Stats stats = report_.stats;
  stats.graphs = graphs;
  return stats;
}

std::string Function::explain() const {
  const auto entries = cache_.entries();
  const std::scoped_lock lock(mutex_);
  return report_.explain(name_, entries) + graphs_.explain();
}

}  // namespace polytrace::runtime
