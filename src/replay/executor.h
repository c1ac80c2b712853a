// Makes and runs the plans of one wrapped function, on whichever device they belong to.
#pragma once

#include <memory>

#include "ops/backend.h"
#include "polytrace/options.h"
#include "replay/capture_cache.h"
#include "replay/plan.h"

namespace polytrace::replay {

struct Executable {
  std::shared_ptr<const Plan> plan;
  std::vector<std::string> rewrites;
  std::shared_ptr<CaptureCache::Slot> slot;  // null if the plan is never captured
};

class Executor {
 public:
  explicit Executor(const Options& options);

  std::shared_ptr<const Executable> compile(ir::Program tape);
  // The same plan, which is captured as it runs if it can be.
  std::shared_ptr<const Executable> with_capture(Executable executable);
  std::vector<c10::IValue> run(const Executable& executable, const Run& run);
  bool has_backend_for(c10::Device device) const { return backend_of(device) != nullptr; }
  // From now on, since the model quantizes what its plans compute.
  void keep_bits() { keeps_bits_ = true; }
  // One more function makes its plans here.
  void add_user();
  // The model is about to allocate as eager does, on top of whatever replays have kept.
  static void make_room();

  // Empty unless there was a plan on a CUDA device.
  std::string explain() const { return captures_.explain(); }

 private:
  const ops::Backend* backend_of(c10::Device device) const;

  const Options& options_;
  std::atomic<bool> keeps_bits_ = false;
  CaptureCache captures_;
};

}  // namespace polytrace::replay
