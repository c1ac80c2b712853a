// Tapes a real run, which it never disturbs.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <optional>
#include <span>

#include "trace/autocast_cache.h"
#include "trace/host.h"
#include "trace/interception.h"
#include "trace/refusal.h"
#include "trace/tape.h"
#include "trace/weight_casts.h"

namespace polytrace::trace {

class Recorder final : public Interceptor {
 public:
  Recorder(const Inputs& inputs, Host& host);

  void on_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack) override;
  void on_hidden_read() override;
  void on_abandon() override;
  void on_end() noexcept override;
  // Tapes an operation that `perform` carries out in its own way.
  void record(const c10::OperatorHandle& op, torch::jit::Stack& stack,
              c10::function_ref<void()> perform);

  // The first thing that made the run unfit for replay.
  const std::optional<Refusal>& refusal() const { return refusal_; }
  // The same for what is wrong only if the model's code is skipped. Once the run is over.
  std::optional<Refusal> refusal_to_skip_code() const { return autocast_.refusal(tape_); }
  // As far as the run has come.
  Tape& tape() { return tape_; }
  // `outputs` are the tensors and numbers in the model's result. Throws Refused.
  Tape& finish(std::span<const c10::IValue> outputs);

 private:
  // A literal that lives in someone else's memory, such as a NumPy array's.
  struct Borrowed {
    ValueId value;
    at::Tensor tensor;
    at::Tensor copy;
  };

  template <class Step>
  void unless_refused(Step&& step);
  Node begin_node(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);
  bool can_guard(const Node& node, std::span<const c10::IValue> results) const;
  void end_node(Node& node, std::span<const c10::IValue> results);
  void follow_attention_order(const Node& node);
  Argument tape_argument(const c10::IValue& argument);
  Argument tape_result(const Node& node, const c10::IValue& result);
  ValueId tape_result(const Node& node, const at::Tensor& tensor);
  ValueId resolve(const at::Tensor& tensor);
  ValueId resolve_alias(const at::Tensor& tensor, ValueId storage);
  ValueId add_value(const at::Tensor& tensor, Value::Origin origin);
  ValueId add_alias(ValueId source, const at::Tensor& alias);
  void expect_assignment(const at::Tensor& weight, const at::Tensor& source);
  void follow_weight_casts();
  bool lives_in(const at::Tensor& tensor, ValueId id) const;
  void check_casts_unwritten(const Node& node) const;
  void close_weight_casts();
  void tidy_heap();
  void check_borrowed(ValueId id, bool escapes) const;

  const Inputs& inputs_;
  Host& host_;
  Tape tape_;
  std::optional<Refusal> refusal_;
  ska::flat_hash_map<const c10::TensorImpl*, ValueId> value_of_;
  ska::flat_hash_map<const c10::StorageImpl*, ValueId> storage_of_;
  std::vector<int64_t> offsets_;
  std::vector<bool> is_discrete_;  // made only of integers and booleans
  bool ran_custom_code_ = false;
  std::vector<Borrowed> borrowed_;
  std::vector<WeightCast> weight_casts_;
  AutocastCacheUse autocast_;
  size_t bytes_made_ = 0;  // by results on the CPU
  size_t bytes_at_sweep_ = 0;
  size_t bytes_at_trim_ = 0;
  // Weak references keep the addresses above from being reused, and let the data be freed.
  std::vector<WeakTensor> tensors_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> storages_;
};

}  // namespace polytrace::trace
