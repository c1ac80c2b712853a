#include "runtime/function.h"

#include <utility>

#include "runtime/attempt.h"
#include "runtime/replayer.h"
#include "runtime/verify.h"
#include "trace/recorder.h"

namespace polytrace::runtime {

using trace::Reason;
using trace::Refusal;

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
    : options_(std::move(options)), report_(std::move(name), std::move(source), options_.strict) {
  if (options_.exact && options_.precision != Precision::Full) {
    throw std::invalid_argument("exact keeps every bit of eager's result, which FP8 cannot");
  }
  const auto folder = options_.cache_dir ? options_.cache_dir : store::default_folder();
  if (folder && !folder->empty()) disk_ = std::make_unique<store::Store>(*folder);
}

void Function::operator()(Call& call) {
  if (stands_aside()) return call.run();
  Identified known(call);
  if (known.refusal) return fall_back(call, *known.refusal);
  if (!known.state_is_new && replay(call, known)) return;
  if (const auto refusal = reason_to_skip(call, known.keys)) return fall_back(call, *refusal);
  watch(call, known, expects_many_sizes_);
}

WatchResult Function::force_watch(Call& call) {
  const Identified known(call);
  if (!known.refusal) return watch(call, known, /*on_request=*/true);
  fall_back(call, *known.refusal);
  return {known.refusal};
}

bool Function::replay(Call& call, Identified& known) {
  Replayer replayer(cache_, executor_, call, *known.signature, known.keys);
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
  report_.replayed(*replayer.entry);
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

WatchResult Function::watch(Call& call, const Identified& known, bool on_request) {
  const Signature* signature = nullptr;
  std::unique_ptr<trace::Recorder> recorder;
  if (const auto refusal = attempt(call, [&] {
        trace::Interception::check_possible();
        signature = &call.prepare_to_watch();
        recorder = std::make_unique<trace::Recorder>(signature->inputs, call);
      })) {
    fall_back(call, *refusal);
    return {refusal};
  }

  replay::Executor::make_room();
  if (known.state_is_new) cache_.forget_outdated();
  run_model([&] {
    const trace::Interception interception(*recorder);
    call.run_watched();
  });

  // The schedule keeps to the family that the next such call will be looked up under.
  const uint64_t family = known.keys.family;
  Keys keys;
  CacheUpdate update{};
  if (const auto refusal = attempt(call, [&] {
        keys = Keys(*signature);  // not before, since the run may have settled a mode
        call.check_purity(recorder->refusal());
        Outcome outcome = call.outcome(/*to_keep=*/true);
        trace::Tape tape = recorder->finish(outcome.outputs);
        if (options_.verify) check_verifiable(tape);
        update = update_cache(cache_, disk_.get(), name(),
                              {call, *signature, keys, std::move(tape), std::move(outcome.recipe)});
        call.keep_state();
      })) {
    schedule_.refused(family, keys.exact, *refusal);
    report_.fell_back(*refusal);
    return {refusal};
  }

  std::string cause = "its sizes or numbers are new";
  if (known.state_is_new) cause = call.describe_state_change();
  if (update.new_guards || update.from_disk) cause = update.entry->origin;
  report_.watched(update, cause);
  schedule_.bound(family, update.new_guards || known.state_is_new, cause);
  if (on_request) schedule_.replayed(family);
  return {std::nullopt, update, signature->inputs.sizes()};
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
