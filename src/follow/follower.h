// Lets a model's code run once, while a fast plan does its arithmetic.
//
// An operation whose results can be foreseen is put off and answered with stand-ins. Any other runs
// at once, after those before it if it could notice. The model's code is never started again.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <memory>

#include "follow/precedents.h"
#include "follow/room.h"
#include "follow/segment.h"
#include "trace/recorder.h"

namespace polytrace::follow {

class Follower final : public trace::Interceptor {
 public:
  // The recorder tapes the run as if it were a real one. Without precedents it is one.
  // `is_familiar` says that such a model has been seen whole, and did not quantize its activations.
  // Any other may do so after a side exit, so what runs before one keeps eager's bits.
  Follower(trace::Host& host, trace::Recorder& recorder,
           std::shared_ptr<const Precedents> precedents, Runner runner, bool is_familiar);
  ~Follower() override;
  Follower(const Follower&) = delete;
  Follower& operator=(const Follower&) = delete;

  void on_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack) override;
  void on_hidden_read() override { recorder_.on_hidden_read(); }
  void on_unseen_write() override { segment_->run(&host_); }
  void on_abandon() override;
  void on_end() noexcept override { recorder_.on_end(); }

  // Runs what is still put off. If that is interrupted, a stand-in does it when it is used.
  void finish();
  // Of the operations that compute something.
  int64_t put_off() const { return put_off_; }
  int64_t run_at_once() const { return run_at_once_; }
  // Whether this run has something to teach.
  bool lacked_precedents() const { return lacked_precedents_; }
  // False too once the run has come to an operator that is new.
  bool is_familiar() const { return is_familiar_; }

 private:
  struct Step;
  // A tensor that has its data, as the segment knows it.
  struct Read {
    ir::ValueId id;
    at::Tensor tensor;
    at::Tensor copy;  // if the segment does not read it where it lies
  };

  void begin_segment();
  void perform(const c10::OperatorHandle& op, torch::jit::Stack& stack);
  void describe(Step& step);
  ir::ValueId value_of(const at::Tensor& tensor, const c10::Argument& formal, Step& step);
  bool take_view(Step& step, torch::jit::Stack& stack);
  bool try_to_put_off(Step& step, torch::jit::Stack& stack);
  bool writes_only_to_a_stand_in(const Step& step) const;
  bool take_cached_casts(Step& step, const ir::Metadata& result, torch::jit::Stack& stack);
  void commit(Step& step);
  void roll_back(const Step& step);
  void notice_new_operator(const ir::Node& node);
  void run_now(const Step& step, torch::jit::Stack& stack);

  trace::Host& host_;
  trace::Recorder& recorder_;
  std::shared_ptr<const Precedents> precedents_;  // null once nothing more may be put off
  const Runner runner_;
  const Segment::Surroundings surroundings_;
  std::shared_ptr<Segment> segment_;
  ska::flat_hash_map<const c10::TensorImpl*, Read> reads_;
  ska::flat_hash_set<const c10::StorageImpl*> memory_read_;  // where it lies
  Room room_;
  bool is_familiar_;
  size_t bytes_kept_ = 0;  // of the segment's inputs, apart from the model's own
  size_t largest_kept_ = 0;
  int64_t put_off_ = 0;
  int64_t run_at_once_ = 0;
  bool lacked_precedents_ = precedents_ == nullptr;
};

}  // namespace polytrace::follow
