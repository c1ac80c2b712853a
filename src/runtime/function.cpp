#include "runtime/function.h"

#include <utility>

#include "runtime/attempt.h"
#include "runtime/replayer.h"
#include "runtime/verify.h"

namespace polytrace::runtime {

using trace::Reason;
using trace::Refusal;

namespace {

std::unique_ptr<store::Store> open_disk(const Options& options) {
  const auto folder = options.cache_dir ? options.cache_dir : store::default_folder();
  return folder && !folder->empty() ? std::make_unique<store::Store>(*folder) : nullptr;
}

}  // namespace

struct Function::Identified {
  const Signature* signature = nullptr;  // until the call is watched
  Keys keys;
  std::optional<Refusal> refusal;
  bool state_is_new = false;

  explicit Identified(Call& call) {
    refusal = attempt(call, [&] {
      if (auto mode = ir::foreign_mode()) throw trace::Refused(Reason::ForeignMode, *mode);
      signature = &call.identify();
      keys = Keys(*signature);
      state_is_new = signature->state == kUnknownState;
    });
  }
};

Function::Function(std::string name, std::string source, Options options)
    : options_(std::move(options)),
      disk_(open_disk(options_)),
      report_(std::move(name), std::move(source), options_.strict) {
  if (options_.exact && options_.precision != Precision::Full) {
    throw std::invalid_argument("exact keeps every bit of eager's result, which FP8 cannot");
  }
}

void Function::operator()(Call& call) {
  if (stands_aside()) return call.run();
  Identified known(call);
  if (known.refusal) return fall_back(call, *known.refusal);
  if (!known.state_is_new && call.vouches_for_state() && replay(call, known)) return;
  if (const auto refusal = reason_to_skip(call, known.keys)) return fall_back(call, *refusal);
  watch(call, known, /*on_request=*/false);
}

WatchResult Function::force_watch(Call& call) {
  const Identified known(call);
  if (!known.refusal) return watch(call, known, /*on_request=*/true);
  fall_back(call, *known.refusal);
  return {known.refusal};
}

bool Function::replay(Call& call, Identified& known) {
  Replayer replayer(cache_, plans_, following_, call, *known.signature, known.keys);
  bool served = false;
  if (const auto failure = attempt(call, [&] {
        served = replayer.from_binding() || (!options_.confirm && replayer.on_guards());
        if (served && !options_.verify) call.deliver(replayer.recipe, std::move(replayer.outputs));
      })) {
    recover(call, known.keys, replayer.journal, failure->detail);
    return true;
  }
  known.state_is_new = replayer.found_weights_moved;
  if (!served) return false;
  report_.replayed(replayer.entry.get());
  schedule_.replayed(known.keys.family);
  if (options_.verify)
    verify(call, replayer.recipe, std::move(replayer.outputs), replayer.journal, options_);
  return true;
}

// Bad values fail in a replay as they would in eager, so the model gets to raise its own error.
void Function::recover(Call& call, const Keys& keys, replay::Journal& journal,
                       const std::string& failure) {
  journal.undo();
  if (journal.is_final()) cache_.unbind(keys.binding);
  run_model([&] {
    if (journal.is_final()) throw std::runtime_error(failure);
    call.run();
  });
  cache_.unbind(keys.binding);
  const Refusal refusal{Reason::InternalError, "its replay went wrong: " + failure, {}};
  schedule_.refused(keys.family, keys.exact, refusal);
  report_.fell_back(refusal);
}

std::optional<Refusal> Function::reason_to_skip(Call& call, const Keys& keys) {
  if (options_.strict || !schedule_.is_waiting(keys.family)) return std::nullopt;
  return schedule_.skip(keys.family, keys.exact, call.edited_since_refusal());
}

WatchedRun::Manner Function::manner_of_watching(Call& call, const Keys& keys, bool on_request) {
  using Sizes = WatchedRun::Sizes;
  if (on_request) return {};
  const bool was_refused = schedule_.was_refused(keys.family);
  WatchedRun::Manner manner{was_refused ? nullptr : following_.precedents()};
  if (!call.takes_symbolic_sizes()) return manner;
  const auto admitting = cache_.derivations(keys.context, keys.sizes);
  const bool has_guards = !call.vouches_for_state() && !was_refused && !admitting.empty() &&
                          !admitting[0]->tape.guesses_aliases &&
                          (!options_.confirm || cache_.binding(keys.binding));
  manner.sizes = has_guards ? Sizes::Known : needs_plain_sizes_ ? Sizes::Pinned : Sizes::Symbolic;
  return manner;
}

WatchResult Function::watch(Call& call, const Identified& known, bool on_request) {
  const Signature* signature = nullptr;
  std::unique_ptr<WatchedRun> run;
  if (const auto refusal = attempt(call, [&] {
        trace::Interception::check_possible();
        signature = &call.prepare_to_watch();
        run = std::make_unique<WatchedRun>(call, signature->inputs, following_,
                                           manner_of_watching(call, known.keys, on_request));
      })) {
    fall_back(call, *refusal);
    return {refusal};
  }
  if (known.state_is_new) cache_.forget_outdated();
  bool has_run = false;
  run_model([&] { has_run = run->run(); });
  if (has_run) return learn_from(*run, call, *signature, known, on_request);
  needs_plain_sizes_ = true;
  run.reset();
  return watch(call, known, on_request);
}

WatchResult Function::learn_from(WatchedRun& run, Call& call, const Signature& signature,
                                 const Identified& known, bool on_request) {
  // The schedule keeps to the family that the next such call will be looked up under.
  const uint64_t family = known.keys.family;
  const bool is_new = !call.vouches_for_state() && !cache_.binding(known.keys.binding);
  Keys keys;
  CacheUpdate update{};
  bool has_learned = false;
  if (const auto refusal = attempt(call, [&] {
        keys = Keys(signature);  // not before, since the run may have settled a mode
        Watched watched = run.finish(signature, keys);
        if (options_.verify) check_verifiable(watched.tape);
        has_learned = run.lacked_precedents() && following_.learn(watched.tape);
        if (run.manner.sizes == WatchedRun::Sizes::Known) {
          update.entry = recheck(cache_, std::move(watched));
        } else {
          update = update_cache(cache_, disk_.get(), name(), std::move(watched));
        }
        call.keep_state();
      })) {
    schedule_.refused(family, keys.exact, *refusal);
    report_.fell_back(*refusal);
    return {refusal};
  }

  // Following is the only replay that such a model has.
  const bool is_replay = !call.vouches_for_state() && !on_request && !update.recorded &&
                         !update.from_disk && !(options_.confirm && is_new);
  if (update.entry && (!is_replay || update.new_guards || has_learned))
    following_.save(update.entry->specialization);
  std::string cause = "its sizes or numbers are new";
  if (known.state_is_new) cause = call.describe_state_change();
  if (update.new_guards || update.from_disk) cause = update.entry->origin;
  if (is_replay) {
    report_.replayed(update.entry.get());
  } else {
    report_.watched(update, cause);
  }
  schedule_.bound(family, update.new_guards || known.state_is_new, cause);
  if (is_replay || on_request || expects_many_sizes_ || (run.has_followed() && !known.state_is_new))
    schedule_.replayed(family);
  return {std::nullopt, update, keys.sizes};
}

void Function::run_model(c10::function_ref<void()> run) {
  try {
    run();
  } catch (...) {
    report_.fell_back({Reason::ModelRaised, {}, {}});
    throw;
  }
}

void Function::fall_back(Call& call, const Refusal& refusal) {
  report_.fell_back(refusal);
  call.run();
}

}  // namespace polytrace::runtime
