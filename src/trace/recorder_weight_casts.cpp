// How the recorder follows the weights that a model casts, as weight_casts.h describes them.
#include "trace/recorder.h"

namespace polytrace::trace {
namespace {

[[noreturn]] void refuse_assignment() {
  throw Refused(Reason::ChangesState, "it assigns to a tensor's `.data`");
}

}  // namespace

bool Recorder::lives_in(const at::Tensor& tensor, ValueId id) const {
  const auto storage = storage_of_.find(tensor.storage().unsafeGetStorageImpl());
  return storage != storage_of_.end() && storage->second == id;
}

// A weight may be given only its own memory, or the cast of itself that has just been made.
void Recorder::expect_assignment(const at::Tensor& weight, const at::Tensor& source) {
  if (weight.is_same(source)) return;
  // It changes nothing for as long as both stay where they are.
  if (unsupported_kind(weight) == nullptr && weight.is_alias_of(source) && host_.may_hold(weight) &&
      same_view(weight.tensor_data(), source.tensor_data())) {
    return host_.pin(weight);
  }
  const ValueId from = resolve(weight);
  const ValueId to = resolve(source);
  if (!tape_.nodes.empty() && !tape_.nodes.back().results.empty()) {
    Node& cast = tape_.nodes.back();
    WeightCast* swap = find_cast(weight_casts_, weight);
    if (cast.results[0].value() == to && !cast.arguments.empty() &&
        cast.arguments[0].value() == from) {
      if (cast.casts_weight) return;
      cast.casts_weight = true;
      if (swap == nullptr && tape_.values[from].origin == Value::Origin::State &&
          widens(tape_, cast)) {
        host_.pin(weight);
        tape_.values[from].slot = kNoSlot;
        return weight_casts_.push_back(WeightCast::of(weight, from, to));
      }
      if (swap != nullptr && swap->narrow == kNoValue && narrows(tape_, cast) &&
          source.scalar_type() == swap->original.scalar_type()) {
        swap->narrow = to;
        return;
      }
    }
  }
  refuse_assignment();
}

// The assignment itself is not seen, so this looks at what has become of each weight.
void Recorder::follow_weight_casts() {
  std::erase_if(weight_casts_, [&](const WeightCast& swap) {
    const c10::TensorImpl* weight = swap.weight.unsafeGetTensorImpl();
    if (value_of_.at(weight) == swap.state && lives_in(swap.weight, swap.wide)) {
      add_alias(swap.wide, swap.weight);
    }
    if (!lives_in(swap.weight, swap.narrow) || !swap.can_end()) return false;
    swap.end();
    value_of_[weight] = swap.state;
    return true;
  });
}

void Recorder::check_casts_unwritten(const Node& node) const {
  for (const ValueId id : node.written) {
    const ValueId storage = tape_.values[id].storage;
    for (const WeightCast& swap : weight_casts_) {
      if (storage == tape_.values[swap.state].storage || storage == swap.wide ||
          storage == swap.narrow) {
        refuse_assignment();
      }
    }
  }
}

void Recorder::close_weight_casts() {
  follow_weight_casts();
  if (!weight_casts_.empty()) refuse_assignment();
}

}  // namespace polytrace::trace
