// Finds a tape's guards by going through it beside the model's code, which is given symbolic sizes.
#pragma once

#include <c10/util/FunctionRef.h>

#include <map>
#include <span>
#include <vector>

#include "trace/generalization.h"
#include "trace/host.h"
#include "trace/interception.h"
#include "trace/refusal.h"
#include "trace/weight_casts.h"

namespace polytrace::trace {

// Runs the model on the given stand-ins for its input tensors, and returns its outputs.
using RunWithoutData = c10::function_ref<std::vector<c10::IValue>(std::span<const at::Tensor>)>;

// As an interceptor it answers from a finished tape, without data.
class Generalizer final : public Interceptor {
 public:
  Generalizer(Tape& tape, const Inputs& inputs, Host& host);
  ~Generalizer() override;
  Generalizer(const Generalizer&) = delete;
  Generalizer& operator=(const Generalizer&) = delete;

  void pin(std::span<const Pin> pins);
  void pin_everything(const std::string& source);
  // Throws Refused.
  Generalization run(RunWithoutData model);

  void on_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack) override;
  void on_hidden_read() override;
  void on_end() noexcept override;

  // The same in steps, which may also keep pace with a tape as it grows. They throw if the model
  // departs from the tape, and leave the cause in `refusal`.
  const Node& step(const c10::OperatorHandle& op, std::span<const c10::IValue> given);
  at::Tensor proxy_for(size_t id, const at::Tensor& real = {});
  Generalization conclude(std::span<const c10::IValue> outputs);
  const std::optional<Refusal>& refusal() const { return refusal_; }
  MetadataReads& reads() const { return *reads_; }

 private:
  const Node& current() const { return tape_.nodes[next_]; }
  guards::GuardSet& guards() const { return *reads_->guards; }
  [[noreturn]] void refuse(Reason reason, std::string detail);
  [[noreturn]] void mismatch(std::string detail);
  void cast_weight(const Node& cast, torch::jit::Stack& stack);
  void allow_assignment(const c10::OperatorHandle& op, torch::jit::Stack& stack);
  bool is_weight_cast(const at::Tensor& tensor, ValueId id) const;
  void skip_implicit_nodes();
  void follow_reshape(const Node& node, std::span<const c10::IValue> arguments);
  std::vector<rules::SymbolicArgument> match(std::span<const c10::IValue> given,
                                             std::span<const Argument> taped);
  bool match(const c10::IValue& given, const Argument& taped, size_t position,
             rules::SymbolicArgument& symbolic);
  bool stands_for(const at::Tensor& tensor, ValueId id);
  bool match_constant(const c10::IValue& given, const c10::IValue& taped, size_t position,
                      rules::SymbolicArgument& symbolic);
  bool match_element(const c10::IValue& given, const c10::IValue& taped, SizeUse use,
                     rules::SymbolicArgument& symbolic);
  c10::SymNode symbol_in(const c10::IValue& value) const;
  void derive_shapes(const Node& node, std::span<const rules::SymbolicArgument> arguments);
  void keep_shape(ValueId id, const Shape& derived);
  bool agree(const std::vector<Shape>& shapes, const std::vector<ValueId>& results) const;

  Tape& tape_;
  const Inputs& inputs_;
  Host& host_;
  // Shared with the guards, which outlive the host if the model keeps a size.
  std::shared_ptr<std::function<std::string()>> locate_ =
      std::make_shared<std::function<std::string()>>([] { return std::string(); });
  std::shared_ptr<MetadataReads> reads_ = std::make_shared<MetadataReads>();
  // Weak, since the factories copy a tensor that anyone else still holds.
  std::vector<std::optional<WeakTensor>> proxies_;
  std::map<ValueId, size_t> alias_nodes_;  // the implicit node that makes each value
  std::vector<WeightCast> weight_casts_;
  std::map<ValueId, c10::weak_intrusive_ptr<c10::StorageImpl>> cast_memory_;
  Generalization found_;
  size_t next_ = 0;
  std::optional<Refusal> refusal_;
};

// Tries symbolic sizes, then pins those that the model wanted as plain numbers, and at last all.
// Throws Refused if none of these repeats the tape.
// Puts right the aliases that the tape has guessed.
Generalization generalize(Tape& tape, const Inputs& inputs, Host& host, RunWithoutData run);

}  // namespace polytrace::trace
