// One call of a wrapped function, as the language that makes it presents it.
#pragma once

#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "trace/host.h"
#include "trace/refusal.h"
#include "trace/tape.h"

namespace polytrace::runtime {

// Names one snapshot of the model's state. Never reused.
using StateId = uint64_t;
inline constexpr StateId kUnknownState = 0;

struct Signature {
  StateId state = kUnknownState;
  ir::Inputs inputs;
  std::string key;      // everything in the arguments but their tensors and generators
  uint64_t family = 0;  // a hash of the same without the values of numbers
};

// How to put a result together from its outputs.
struct Recipe {
  std::string structure;               // the same in every process
  std::string identities;              // the objects that `structure` names only by their class
  std::shared_ptr<const void> detail;  // for the Call alone; valid while its state is

  bool same_as(const Recipe& other) const {
    return structure == other.structure && identities == other.identities;
  }
};

struct Outcome {
  std::vector<c10::IValue> outputs;  // the tensors and numbers in the result
  Recipe recipe;
};

// What a model's regions made of a call that could not be replayed whole.
enum class Regions : uint8_t { None, Learning, Served };

class Call;
// Presents an earlier call again, in its modes but without its tensors.
using Later = std::function<void(c10::function_ref<void(Call&)> use)>;

// Methods throw trace::Refused for what cannot be replayed. Those that run the model keep its
// result for the caller and let its errors through.
class Call : public trace::Host {
 public:
  // Looks for a snapshot that still holds.
  virtual const Signature& identify() = 0;
  // Takes a snapshot if none holds.
  virtual const Signature& prepare_to_watch() = 0;
  virtual std::vector<std::string> input_names() = 0;
  // Tells apart the models of one name, beside the types of the weights in their slots.
  virtual std::string kind() const { return {}; }
  // Whether the model differs from when it was last refused, in more than it changes itself.
  virtual bool edited_since_refusal() { return false; }
  // Why no snapshot held.
  virtual std::string describe_state_change() { return "the model's state changed"; }

  virtual void run() = 0;
  virtual bool has_regions() const { return false; }
  // As `run`, while its submodules are replayed where they can be.
  virtual Regions run_with_regions() {
    run();
    return Regions::None;
  }
  // Whether a replay of it would save more than the checks cost.
  virtual bool is_worth_replaying(const trace::Tape& /*tape*/) { return true; }
  // `stand_ins`, unless empty, take the place of the input tensors.
  virtual void run_watched(std::span<const at::Tensor> stand_ins) = 0;
  // Whether a size cannot be read unnoticed, so that the call itself may have symbolic ones.
  virtual bool takes_symbolic_sizes() const { return false; }
  // False if the model's code has to run in every call, since no snapshot covers what it reads.
  virtual bool vouches_for_state() const { return true; }
  // After a watched run: refuses one that had side effects, or for what the tape `found`.
  virtual void check_purity(const std::optional<trace::Refusal>& found) = 0;
  // Of the last run. Its recipe can be used later only with `to_keep`.
  virtual Outcome outcome(bool to_keep) = 0;
  // A hash of the code that the watched run entered, if that can be known.
  virtual std::optional<uint64_t> code_entered() { return std::nullopt; }
  // On a copy of the arguments as they were, leaving the state as it is. Refuses on any error.
  virtual Outcome run_without_data(std::span<const at::Tensor> stand_ins) = 0;
  // Empty if a snapshot vouches for the model.
  virtual Later for_later() const { return {}; }
  // A binding now depends on the snapshot.
  virtual void keep_state() {}

  // Makes a replay's outputs the call's result.
  virtual void deliver(const Recipe& recipe, std::vector<c10::IValue> outputs) = 0;
  // Shown each error that is about to become a fallback. Throws again one that must end the call.
  virtual void note_error(const std::exception& /*error*/) {}
};

}  // namespace polytrace::runtime
