// The latest plans of one model. Identical programs share one, as the calls of like blocks do.
// Safe from many threads.
#pragma once

#include <mutex>

#include "replay/executor.h"
#include "runtime/limits.h"
#include "runtime/lru.h"

namespace polytrace::runtime {

class Plans {
 public:
  explicit Plans(const Options& options) : executor(options) {}

  // With a CUDA graph of its own, since a graph keeps to the addresses of its weights.
  std::shared_ptr<const replay::Executable> for_binding(const ir::Program& tape);
  // With `may_capture`, one that comes again gets a CUDA graph.
  std::shared_ptr<const replay::Executable> for_segment(const ir::Program& segment,
                                                        bool may_capture);

  replay::Executor executor;

 private:
  // It holds no tensor of the model's, so it outlasts any change of weights.
  struct Known {
    const ir::Program program;
    std::mutex mutex;  // for the two below, which are made on first use
    std::shared_ptr<const replay::Executable> executable;
    std::shared_ptr<const replay::Executable> captured;
  };

  std::shared_ptr<Known> entry_for(const ir::Program& program);

  std::mutex mutex_;
  Lru<uint64_t, Known> known_{limits::kSharedPlans};
};

}  // namespace polytrace::runtime
