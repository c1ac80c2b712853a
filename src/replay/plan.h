// A tape made ready to run again, on any thread and without the model's code.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "polytrace/options.h"
#include "replay/journal.h"
#include "trace/interception.h"
#include "trace/tape.h"

namespace polytrace::replay {

// An operation did not do what it did on the tape.
struct Diverged : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A question about a mask got the answer for which this plan was not made.
struct OtherAnswer : Diverged {
  OtherAnswer() : Diverged("a mask gave the other answer") {}
};

class Plan {
 public:
  // Rewritten for speed. Its results are held to the tape's sizes, and its outputs to its strides.
  static Plan optimized(trace::Tape tape, const Options& options);
  // The tape's operations as they stand, whatever sizes they give.
  static Plan plain(trace::Tape tape);

  // Returns the outputs. An `interceptor` is handed each operation to run.
  std::vector<c10::IValue> run(const ir::Inputs& inputs, Journal& journal,
                               trace::Interceptor* interceptor = nullptr) const;

  // The same in steps. Registers hold the tensor of each value but the model's own.
  using Registers = std::vector<at::Tensor>;
  Registers start(const ir::Inputs& inputs) const;
  void run_nodes(size_t first, size_t end, Registers& registers,
                 std::span<const at::Generator> generators, Journal& journal,
                 trace::Interceptor* interceptor = nullptr) const;
  std::vector<c10::IValue> finish(const Registers& registers,
                                  std::span<const at::Generator> generators) const;

  const trace::Tape& tape() const { return tape_; }
  const std::vector<std::string>& rewrites() const { return rewrites_; }

 private:
  explicit Plan(trace::Tape tape);

  c10::IValue materialize(const ir::Argument& argument, const Registers& registers,
                          std::span<const at::Generator> generators) const;
  void note_effects(const ir::Node& node, const torch::jit::Stack& arguments,
                    const std::vector<at::Tensor>& registers, Journal& journal) const;
  void store(ir::ValueId id, at::Tensor tensor, std::vector<at::Tensor>& registers) const;

  trace::Tape tape_;
  std::vector<std::string> rewrites_;
  std::vector<c10::SmallVector<ir::ValueId, 4>> released_after_;  // one list for each node
  std::vector<bool> own_kernel_;                                  // one for each node
  std::vector<bool> restores_layout_;                             // one for each value
  bool checks_sizes_ = false;
  bool makes_parameters_ = false;
};

}  // namespace polytrace::replay
