// Operations that have been put off, and the tensors that stand in for their results.
#pragma once

#include <c10/core/Stream.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>

#include "ir/program.h"
#include "trace/host.h"

namespace polytrace::follow {

// Gives a program's outputs. The host, unless null, is asked now and then whether to stop.
using Runner =
    std::function<std::vector<c10::IValue>(const ir::Program&, const ir::Inputs&, trace::Host*)>;

// It writes only to its own results and draws nothing, so it can run on any thread, and again if
// it was interrupted.
class Segment {
 public:
  struct Surroundings {
    ir::Modes modes;
    c10::impl::LocalDispatchKeySet keys;
    trace::Host::Detach detach;
  };

  Segment(const Surroundings& surroundings, const Runner* runner);

  // For the next value from outside.
  void add_input(at::Tensor tensor);
  // False once the model has gone over to another stream of the segment's device.
  bool is_on_its_stream() const;
  // What its stand-ins that are still alive will take.
  size_t live_bytes();
  // Gives data to the stand-ins that are still alive.
  void run(trace::Host* host = nullptr);
  bool has_run() const { return has_run_; }
  // For what follows. Another thread may have run the segment by then.
  std::unique_lock<std::recursive_mutex> lock();

  ir::Program program;
  // Each of its results that has memory of its own.
  std::vector<std::pair<ir::ValueId, c10::weak_intrusive_ptr<c10::StorageImpl>>> memories;
  const Runner* runner;  // null once the call is over, and then nothing is rewritten

 private:
  void run_locked(trace::Host* host);

  const Surroundings surroundings_;
  ir::Inputs inputs_;
  std::optional<c10::Stream> stream_;
  bool is_running_ = false;
  std::recursive_mutex mutex_;
  std::atomic<bool> has_run_ = false;
};

// An ordinary tensor in every way, but that its memory comes when someone asks for it.
class StandIn final : public c10::TensorImpl {
 public:
  // The result `id` of the segment, in memory of its own.
  static at::Tensor make(const std::shared_ptr<Segment>& segment, ir::ValueId id);
  // Its result `id`, which is `view` of another stand-in.
  static at::Tensor like(const at::Tensor& view, const StandIn& base, ir::ValueId id);
  // Null for any other tensor, and for one that has its data.
  static StandIn* of(const at::Tensor& tensor);

  StandIn(c10::Storage storage, c10::DispatchKeySet keys, c10::ScalarType dtype,
          std::shared_ptr<Segment> segment, ir::ValueId id);

  // Every way to a tensor's data passes one of these.
  bool has_storage() const override;
  const c10::Storage& storage() const override;

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allow_change) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allow_change) const override;

  const std::shared_ptr<Segment> segment;
  const ir::ValueId id;

 private:
  void fetch_data() const;
};

size_t bytes_of(const ir::Metadata& tensor);

// Makes `copy` what `view` is to autograd, but of `base`. Gradients, and `_base`, go by that.
void copy_view_relation(const at::Tensor& view, const at::Tensor& base, const at::Tensor& copy);

// While it lives, this thread looks at the stand-ins of `segment`, if any, without running it.
class Inspection {
 public:
  explicit Inspection(const Segment* segment);
  ~Inspection();
  Inspection(const Inspection&) = delete;
  Inspection& operator=(const Inspection&) = delete;

 private:
  const Segment* outer_;
};

}  // namespace polytrace::follow
