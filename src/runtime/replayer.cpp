#include "runtime/replayer.h"

#include <algorithm>

#include "log/log.h"
#include "passes/passes.h"
#include "runtime/attempt.h"
#include "trace/recorder.h"

namespace polytrace::runtime {

bool Replayer::from_binding() {
  for (auto binding = cache_.binding(keys_.binding); binding; binding = binding->alternative) {
    if (!binding->fits_weights()) {
      cache_.forget(signature_.state);
      found_weights_moved = true;
      return false;
    }
    const auto executable = binding->executable(plans_);
    try {
      call_.detach()([&] {
        outputs = plans_.executor.run(*executable, {signature_.inputs, journal, &call_});
      });
    } catch (const replay::OtherAnswer&) {
      journal.undo();
      got_other_answer = true;
      continue;
    }
    entry = binding->entry;
    coarsest_type = executable->plan->coarsest_type();
    recipe = binding->recipe;
    return true;
  }
  return false;
}

bool Replayer::on_guards() {
  const std::vector<int64_t>& sizes = keys_.sizes;
  for (const auto& derivation : cache_.derivations(keys_.context, sizes)) {
    // This run may fail and be made again, which one rank of a sharded model cannot do alone.
    if (derivation->contradicted || derivation->tape.has(ir::kCommunicates) ||
        !std::ranges::all_of(trace::cast_weights(derivation->tape), trace::owns_memory)) {
      continue;
    }
    trace::Tape tape;
    if (const auto failure =
            attempt(call_, [&] { call_.detach()([&] { tape = retape(*derivation, sizes); }); })) {
      log::debug("the guards alone did not serve: " + failure->detail);
      journal.undo();
      continue;
    }
    cache_.touch(*derivation);
    entry = cache_.add(derivation->entry);
    recipe = derivation->recipe;
    const auto branch_set = cache_.branch_set(keys_.branch_set, call_);
    branch_set->add(derivation);
    cache_.bind(keys_.binding, std::make_shared<Binding>(signature_.state, entry, std::move(tape),
                                                         recipe, branch_set));
    return true;
  }
  return false;
}

// At a new size the graph's operations are followed in the place of the model's code. That gives
// their sizes and strides there, which are held against what the guards assume.
trace::Tape Replayer::retape(const Derivation& derivation, std::span<const int64_t> sizes) {
  const replay::Plan plan(instantiate(derivation.tape, derivation.general, sizes));
  trace::Recorder recorder(signature_.inputs, call_);
  follow::Follower follower(call_, recorder, following_.precedents(),
                            following_.runner(/*may_capture=*/false),
                            !passes::quantizes_activations(derivation.tape));
  outputs = plan.run({signature_.inputs, journal, &call_, &follower});
  follower.finish();
  coarsest_type = plan.coarsest_type();
  following_.note(follower);
  trace::Tape tape = std::move(recorder.finish(outputs));
  // A weight that the model casts has no slot, as the recorder could not see here.
  for (size_t id = 0; id < std::min(tape.values.size(), plan.program().values.size()); ++id) {
    if (plan.program().values[id].slot == ir::kNoSlot) tape.values[id].slot = ir::kNoSlot;
  }
  if (!same_program(tape, plan.program()) || !matches_prediction(tape, derivation.general, sizes))
    throw replay::Diverged("a shape or a layout is not as foreseen");
  if (follower.lacked_precedents()) following_.learn(tape);
  // No model ran, so nothing was assigned to `.data`.
  for (size_t i = 0; i < tape.nodes.size(); ++i)
    tape.nodes[i].casts_weight = plan.program().nodes[i].casts_weight;
  return tape;
}

}  // namespace polytrace::runtime
