#include "runtime/watched_run.h"

#include <algorithm>

#include "log/first_line.h"
#include "log/log.h"
#include "runtime/attempt.h"

namespace polytrace::runtime {

WatchedRun::WatchedRun(Call& call, const ir::Inputs& inputs, Following& following, Manner manner)
    : manner(std::move(manner)), call_(call), following_(following), recorder_(inputs, call) {
  const auto& [precedents, sizes] = this->manner;
  // Even with nothing to put off, a follower finds out whether that will be safe.
  if (precedents || call.has_pointers())
    follower_.emplace(call, recorder_, precedents,
                      following.runner(/*may_capture=*/!call.vouches_for_state()));
  if (sizes == Sizes::Symbolic || sizes == Sizes::Pinned)
    symbolic_.emplace(inputs, call, recorder_, taper(), sizes == Sizes::Pinned);
}

WatchedRun::~WatchedRun() {
  if (follower_) following_.note(*follower_);
}

trace::Interceptor& WatchedRun::taper() {
  if (follower_) return *follower_;
  return recorder_;
}

bool WatchedRun::run() {
  if (!manner.precedents) replay::Executor::make_room();
  try {
    const trace::Interception interception(symbolic_ ? *symbolic_ : taper());
    call_.run_watched(symbolic_ ? symbolic_->arguments() : std::span<const at::Tensor>());
  } catch (const std::exception& error) {
    // What the model has stored away needs its data before anything else can change.
    if (follower_) follower_->on_abandon();
    if (manner.sizes != Sizes::Symbolic || !follow::SymbolicRun::is_to_blame_for(error)) throw;
    log::debug("symbolic sizes failed, so they are pinned: " + log::first_line(error.what()));
    symbolic_->undo();
    return false;
  } catch (...) {
    if (follower_) follower_->on_abandon();
    throw;
  }
  if (follower_) follower_->finish();
  if (symbolic_) give_plain_result();
  return true;
}

// A result that cannot be taken apart keeps its proxies, which become ordinary tensors.
void WatchedRun::give_plain_result() {
  attempt(call_, [&] {
    Outcome outcome = call_.outcome(/*to_keep=*/false);
    symbolic_outputs_ = outcome.outputs;
    for (c10::IValue& output : outcome.outputs) output = symbolic_->for_caller(output);
    call_.deliver(outcome.recipe, std::move(outcome.outputs));
  });
}

Watched WatchedRun::finish(const Signature& signature, const Keys& keys) {
  if (follower_ && follower_->saw_weight_overwritten()) {
    throw trace::Refused(trace::Reason::ChangesState, "it overwrites a weight through a pointer");
  }
  call_.check_purity(symbolic_ && symbolic_->refusal() ? symbolic_->refusal()
                                                       : recorder_.refusal());
  Outcome outcome = call_.outcome(/*to_keep=*/true);
  trace::Tape& tape = recorder_.finish(outcome.outputs);
  std::optional<trace::Generalization> general;
  if (symbolic_) general = symbolic_->conclude(symbolic_outputs_);
  return {call_, signature, keys, std::move(tape), std::move(outcome.recipe), std::move(general)};
}

}  // namespace polytrace::runtime
