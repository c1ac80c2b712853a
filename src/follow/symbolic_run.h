// Finds the guards of a real call as it runs, by giving the model proxies that carry data.
//
// Python could tell such a size from a plain one. C++ cannot read one unnoticed.
#pragma once

#include <list>

#include "replay/journal.h"
#include "trace/disguise.h"
#include "trace/generalizer.h"
#include "trace/recorder.h"

namespace polytrace::follow {

class SymbolicRun final : public trace::Interceptor {
 public:
  // `inner` carries out each operation on real tensors, and has the recorder tape it. With
  // `keeps_identity` the model gets the caller's own tensors, and the caller the model's. A tape
  // cannot tell then whether the model had an argument by another way too.
  SymbolicRun(const ir::Inputs& inputs, trace::Host& host, trace::Recorder& recorder,
              trace::Interceptor& inner, bool pins_sizes, bool keeps_identity);
  ~SymbolicRun() override;
  SymbolicRun(const SymbolicRun&) = delete;
  SymbolicRun& operator=(const SymbolicRun&) = delete;

  // Whether an argument's identity can be kept.
  static bool can_disguise(const at::Tensor& tensor);
  // What the model is given for its input tensors.
  std::span<const at::Tensor> arguments() const { return arguments_; }

  void on_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack) override;
  void on_hidden_read() override { inner_.on_hidden_read(); }
  void on_end() noexcept override;

  // As a real tensor or a plain number.
  static c10::IValue plain(const c10::IValue& value);
  // A part of the model's result.
  c10::IValue for_caller(const c10::IValue& output) const;
  // If so, the guards may lack what that thread has read.
  bool shared_an_argument() const;
  // Once the recorder has its outputs. These are as the model returned them. Throws Refused.
  trace::Generalization conclude(std::span<const c10::IValue> outputs);
  const std::optional<trace::Refusal>& refusal() const { return refusal_; }

  // Whether this is the error of code that cannot take a symbolic number.
  static bool is_to_blame_for(const std::exception& error);
  // Takes back the writes to arguments and weights, and the random draws.
  void undo() { journal_.undo(); }

 private:
  void perform(const c10::OperatorHandle& op, torch::jit::Stack& stack);
  void note_effects(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);
  const ir::Node* keep_pace(const c10::OperatorHandle& op, std::span<const c10::IValue> given);
  // The rest of the call is plain eager.
  void give_up(trace::Refusal refusal);
  void settle_proxies();

  const ir::Inputs& inputs_;
  trace::Host& host_;
  trace::Recorder& recorder_;
  trace::Interceptor& inner_;
  trace::Generalizer generalizer_;
  const bool keeps_identity_;
  std::vector<at::Tensor> arguments_;
  std::list<trace::Disguise> disguises_;
  std::vector<at::Tensor> settled_as_;  // each argument as it was when the pass was given up
  std::optional<trace::Refusal> refusal_;
  replay::Journal journal_;
};

}  // namespace polytrace::follow
