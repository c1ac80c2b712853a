// A program made ready to run again, on any thread and without the model's code.
#pragma once

#include <stdexcept>
#include <string>
#include <vector>

#include "ir/program.h"
#include "replay/journal.h"
#include "trace/host.h"
#include "trace/interception.h"

namespace polytrace::replay {

// An operation did not do what it did on the tape.
struct Diverged : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A value guard got an answer for which this plan was not made.
struct OtherAnswer : Diverged {
  OtherAnswer() : Diverged("a value guard gave another answer") {}
};

// What one run of a plan works with.
struct Run {
  const ir::Inputs& inputs;
  Journal& journal;
  trace::Host* host = nullptr;  // is asked now and then whether to stop
  // Is handed each operation to run. The results' sizes are then its own concern.
  trace::Interceptor* interceptor = nullptr;
};

class Plan {
 public:
  explicit Plan(ir::Program program);

  // Returns the outputs.
  std::vector<c10::IValue> run(const Run& run) const;

  // The same in steps. Registers hold the tensor of each value but the model's own.
  using Registers = std::vector<at::Tensor>;
  Registers start(const ir::Inputs& inputs) const;
  void run_nodes(size_t first, size_t end, Registers& registers, const Run& run) const;
  std::vector<c10::IValue> finish(const Registers& registers, const Run& run) const;
  const at::Tensor& tensor_of(ir::ValueId id, const Registers& registers) const;

  // Of float32, float16 and bfloat16, the one with the fewest digits that it computes in.
  c10::ScalarType coarsest_type() const { return coarsest_type_; }
  const ir::Program& program() const { return program_; }

 private:
  c10::IValue materialize(const ir::Argument& argument, const Registers& registers,
                          const Run& run) const;
  void note_effects(const ir::Node& node, const torch::jit::Stack& arguments,
                    const Registers& registers, Journal& journal) const;
  void store_results(const ir::Node& node, torch::jit::Stack& results, Registers& registers,
                     const Run& run) const;
  void store(ir::ValueId id, at::Tensor tensor, Registers& registers, const Run& run) const;

  ir::Program program_;
  std::vector<c10::SmallVector<ir::ValueId, 4>> released_after_;  // one list for each node
  bool makes_parameters_;
  c10::ScalarType coarsest_type_ = at::kFloat;
};

}  // namespace polytrace::replay
