#include "runtime/function.h"

#include <utility>

#include "passes/passes.h"
#include "runtime/attempt.h"
#include "runtime/explain.h"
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

// Whether it runs its layers again and again, as over frames or tiles.
bool loops(const trace::Tape& tape) {
  const auto is_matrix = [](const ir::Value& value) {
    return value.origin == ir::Value::Origin::State && value.rank() > 1;
  };
  int64_t uses = 0;
  for (const ir::Node& node : tape.nodes)
    ir::for_each_value(node.arguments, [&](ir::ValueId id) { uses += is_matrix(tape.values[id]); });
  return 2 * uses > 3 * std::ranges::count_if(tape.values, is_matrix);
}

// Whether a part of the model may fare better than the whole.
bool may_spare_regions(Reason reason) {
  return reason != Reason::NeedsGradients && reason != Reason::TooSmall;
}

}  // namespace

struct Function::Identified {
  const Signature* signature = nullptr;  // until the call is watched
  Keys keys;
  std::optional<Refusal> refusal;
  bool state_is_new = false;
  bool answer_is_new = false;  // to a value guard

  explicit Identified(Call& call) {
    refusal = attempt(call, [&] {
      if (auto mode = ir::foreign_mode()) throw trace::Refused(Reason::ForeignMode, *mode);
      signature = &call.identify();
      keys = Keys(*signature);
      state_is_new = signature->state == kUnknownState;
    });
  }
};

Function::Shared::Shared(const std::string& name, Options given)
    : options(std::move(given)),
      disk(open_disk(options)),
      ledger(name, disk ? std::optional(disk->folder()) : std::nullopt, limits::kFallbackKinds) {
  if (options.exact && options.precision != Precision::Full) {
    throw std::invalid_argument("exact keeps every bit of eager's result, which 8 bits cannot");
  }
}

Function::Function(std::string name, std::string source, Options options)
    : shared_(std::make_shared<Shared>(name, std::move(options))),
      report_(std::move(name), std::move(source),
              shared_->options.strict ? Report::Role::StrictWhole : Report::Role::Whole,
              shared_->ledger) {}

Function::Function(std::string name, std::string source, Function& whole)
    : shared_(whole.shared_),
      is_region_(true),
      report_(std::move(name), std::move(source), Report::Role::Region, shared_->ledger) {
  shared_->plans.executor.add_user();
}

Service Function::operator()(Call& call) {
  if (stands_aside()) {
    call.run();
    return Service::Fallback;
  }
  const Report::Stopwatch stopwatch(report_);
  Identified known(call);
  if (known.refusal) {
    fall_back(call, *known.refusal);
    return Service::Fallback;
  }
  if (!known.state_is_new && call.vouches_for_state()) {
    if (const auto service = replay(call, known)) return *service;
  }
  if (const auto refusal = reason_to_skip(call, known.keys)) {
    schedule_.skipped(known.keys, fall_back(call, *refusal));
    return Service::Fallback;
  }
  return watch(call, known, /*on_request=*/false).was_followed ? Service::Plan : Service::Watch;
}

WatchResult Function::force_watch(Call& call) {
  const Report::Stopwatch stopwatch(report_);
  const Identified known(call);
  if (!known.refusal) return watch(call, known, /*on_request=*/true);
  fall_back(call, *known.refusal);
  return {known.refusal};
}

std::vector<std::shared_ptr<BranchSet>> Function::branch_sets(StateId state) const {
  if (latest_is_unbound_) {
    throw std::runtime_error(
        name() + " has had other numbers in each of its latest calls, and a " +
        "file holds one set. Repeat the call to export, or give inputs and sizes");
  }
  return cache_.branch_sets(state);
}

std::optional<Refusal> Function::forget_unless_repeatable(StateId state) {
  const auto sets = cache_.branch_sets(state);
  if (sets.empty()) return std::nullopt;
  for (const Branch& branch : sets[0]->branches()) {
    if (auto refusal = repeat(*branch.derivation)) {
      forget(state);
      return refusal;
    }
  }
  return std::nullopt;
}

std::string Function::explain(bool plans, bool full) {
  return report_.summary(plans || full) + following_.explain() + shared_->plans.executor.explain() +
         (plans || full ? explain_graphs(plans) : "");
}

std::string Function::explain_graphs(bool plans) {
  return runtime::explain_graphs(cache_, shared_->plans, plans);
}

std::optional<Service> Function::replay(Call& call, Identified& known) {
  Replayer replayer(cache_, shared_->plans, following_, call, *known.signature, known.keys);
  bool served = false;
  if (const auto failure = attempt(call, [&] {
        served = replayer.from_binding() || (!options().confirm && replayer.on_guards());
        if (served && !options().verify) call.deliver(replayer.recipe, std::move(replayer.outputs));
      })) {
    recover(call, known.keys, replayer.journal, failure->detail);
    return Service::Fallback;
  }
  known.state_is_new = replayer.found_weights_moved;
  known.answer_is_new = replayer.got_other_answer;
  if (!served) return std::nullopt;
  latest_is_unbound_ = false;
  report_.replayed(replayer.entry.get());
  schedule_.replayed(known.keys);
  if (options().verify)
    verify(call, replayer.recipe, std::move(replayer.outputs), replayer.journal, options(),
           replayer.coarsest_type);
  return Service::Plan;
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
  schedule_.refused(keys, refusal);
  report_.fell_back(refusal);
}

std::optional<Refusal> Function::reason_to_skip(Call& call, const Keys& keys) {
  if (report_.is_strict() || !schedule_.is_waiting(keys)) return std::nullopt;
  return schedule_.skip(keys, call.edited_since_refusal());
}

WatchedRun::Manner Function::manner_of_watching(Call& call, const ir::Inputs& inputs,
                                                const Keys& keys, bool on_request) {
  using Sizes = WatchedRun::Sizes;
  if (on_request) return {};
  const bool was_refused = schedule_.was_refused(keys);
  WatchedRun::Manner manner{was_refused ? nullptr : following_.precedents()};
  if (!call.takes_symbolic_sizes()) return manner;
  // A proxy is cut off from gradients.
  if ((was_refused && c10::GradMode::is_enabled()) ||
      std::ranges::any_of(inputs.tensors, &at::Tensor::requires_grad)) {
    manner.sizes = call.vouches_for_state() ? Sizes::Plain : Sizes::Known;
    return manner;
  }
  const auto admitting = cache_.derivations(keys.context, keys.sizes);
  const bool has_guards = !call.vouches_for_state() && !was_refused && !admitting.empty() &&
                          !admitting[0]->tape.guesses_aliases &&
                          (!options().confirm || cache_.binding(keys.binding));
  manner.sizes = has_guards ? Sizes::Known : needs_plain_sizes_ ? Sizes::Pinned : Sizes::Symbolic;
  return manner;
}

WatchResult Function::watch(Call& call, const Identified& known, bool on_request) {
  const Signature* signature = nullptr;
  std::unique_ptr<WatchedRun> run;
  if (const auto refusal = attempt(call, [&] {
        trace::Interception::check_possible();
        signature = &call.prepare_to_watch();
        run = std::make_unique<WatchedRun>(
            call, signature->inputs, following_,
            manner_of_watching(call, signature->inputs, known.keys, on_request));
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
  const bool is_new = !call.vouches_for_state() && !cache_.binding(known.keys.binding);
  const bool was_followed = run.has_followed();
  Keys keys;
  CacheUpdate update{};
  bool has_learned = false;
  // The schedule keeps to the family that the next such call will be looked up under.
  const auto scheduled = [&] {
    Keys same = keys;
    same.family = known.keys.family;
    return same;
  };
  if (const auto refusal = attempt(call, [&] {
        keys = Keys(signature);  // not before, since the run may have settled a mode
        Watched watched = run.finish(signature, keys);
        if (!call.is_worth_replaying(watched.tape)) throw trace::Refused(Reason::TooSmall, {});
        if (!on_request &&
            !schedule_.excuse_answers(known.keys, watched.tape.answers(), known.answer_is_new)) {
          cache_.unbind(keys.binding);
          throw trace::Refused(Reason::ReadsValues, "they are new in each call");
        }
        if (options().verify) check_verifiable(watched.tape);
        has_learned = run.lacked_precedents() && following_.learn(watched.tape);
        if (run.manner.sizes == WatchedRun::Sizes::Known) {
          update.entry = recheck(cache_, std::move(watched));
        } else {
          watched.is_one_off =
              was_followed && !watched.general && schedule_.is_one_off(scheduled());
          update = update_cache(cache_, shared_->disk.get(), name(), std::move(watched));
          latest_is_unbound_ = !update.derivation;
        }
        call.keep_state();
      })) {
    note_refusal(*refusal, run, call, scheduled(), on_request);
    return {refusal, {}, {}, was_followed && refusal->is_setup};
  }

  // Following is the only replay that such a model has.
  const bool is_replay = !call.vouches_for_state() && !on_request && !update.recorded &&
                         !update.from_disk && !(options().confirm && is_new);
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
  schedule_.bound(known.keys, update.new_guards || known.state_is_new, cause);
  if (is_replay || on_request || expects_many_sizes_ || (was_followed && !known.state_is_new))
    schedule_.paid_off(known.keys);
  if (update.recorded && !on_request && call.has_regions() && cache_.entries().size() > 1 &&
      loops(update.derivation->tape))
    schedule_.leave_to_regions(known.keys);
  return {std::nullopt, update, keys.sizes, was_followed};
}

void Function::note_refusal(const Refusal& refusal, WatchedRun& run, Call& call, const Keys& keys,
                            bool on_request) {
  if (passes::quantizes_activations(run.tape())) shared_->plans.executor.keep_bits();
  if (refusal.is_setup && (on_request || schedule_.excuse_setup(keys))) {
    if (run.lacked_precedents()) attempt(call, [&] { following_.learn(run.tape()); });
    report_.watched({}, refusal.text());
    schedule_.bound(keys, /*is_discovery=*/true, refusal.text());
    return;
  }
  const bool has_regions = call.has_regions() && may_spare_regions(refusal.reason);
  int patience = has_regions ? 2 : limits::kWatchesBeforeBackoff;
  // A region has settled while the whole was watched.
  if (is_region_ && cache_.entries().empty()) patience = 1;
  schedule_.refused(keys, refusal, patience);
  report_.fell_back(refusal, has_regions ? Regions::Learning : Regions::None);
}

void Function::run_model(c10::function_ref<void()> run) {
  try {
    run();
  } catch (...) {
    report_.fell_back({Reason::ModelRaised, {}, {}});
    throw;
  }
}

Regions Function::fall_back(Call& call, const Refusal& refusal) {
  if (report_.is_strict() || !call.has_regions() || !may_spare_regions(refusal.reason)) {
    report_.fell_back(refusal);
    call.run();
    return Regions::None;
  }
  Regions regions = Regions::None;
  run_model([&] { regions = call.run_with_regions(); });
  report_.fell_back(refusal, regions);
  return regions;
}

}  // namespace polytrace::runtime
