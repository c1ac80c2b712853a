#include "runtime/watched_run.h"

#include <algorithm>
#include <bitset>

#include "graph/hasher.h"
#include "log/first_line.h"
#include "log/log.h"
#include "runtime/attempt.h"

namespace polytrace::runtime {
namespace {

uint64_t kind_of(const Call& call, const ir::Inputs& inputs) {
  std::bitset<std::numeric_limits<int8_t>::max()> types;
  for (const at::Tensor& weight : inputs.weights) {
    if (weight.defined()) types.set(static_cast<size_t>(weight.scalar_type()));
  }
  return graph::hash_bytes(types.to_string() + call.kind());
}

}  // namespace

WatchedRun::WatchedRun(Call& call, const ir::Inputs& inputs, Following& following, Manner given)
    : manner(std::move(given)),
      call_(call),
      following_(following),
      kind_(kind_of(call, inputs)),
      recorder_(inputs, call) {
  const bool always_runs = !call.vouches_for_state();
  if (manner.precedents) {
    follower_.emplace(call, recorder_, manner.precedents,
                      following.runner(/*may_capture=*/always_runs), following.is_familiar(kind_));
  }
  if (manner.sizes != Sizes::Symbolic && manner.sizes != Sizes::Pinned) return;
  if (always_runs && !std::ranges::all_of(inputs.tensors, follow::SymbolicRun::can_disguise)) {
    manner.sizes = Sizes::Known;
  } else {
    symbolic_.emplace(inputs, call, recorder_, taper(), manner.sizes == Sizes::Pinned,
                      /*keeps_identity=*/always_runs);
  }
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
  call_.check_purity(symbolic_ && symbolic_->refusal() ? symbolic_->refusal()
                                                       : recorder_.refusal());
  if (const auto refusal = recorder_.refusal_to_skip_code(); refusal && call_.vouches_for_state())
    throw trace::Refused(*refusal);
  Outcome outcome = call_.outcome(/*to_keep=*/true);
  if (symbolic_)
    std::ranges::transform(outcome.outputs, outcome.outputs.begin(), follow::SymbolicRun::plain);
  trace::Tape& tape = recorder_.finish(outcome.outputs);
  if (!follower_ || !follower_->is_familiar()) following_.get_to_know(kind_, tape);
  std::optional<trace::Generalization> general;
  if (symbolic_ && symbolic_->shared_an_argument()) {
    manner.sizes = Sizes::Known;
  } else if (symbolic_) {
    general = symbolic_->conclude(symbolic_outputs_);
  }
  return {call_, signature, keys, std::move(tape), std::move(outcome.recipe), std::move(general)};
}

}  // namespace polytrace::runtime
