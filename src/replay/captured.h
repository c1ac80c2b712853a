// The capturable part of a plan as a CUDA graph, between copies of its arguments and its results.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backends/cuda/driver.h"
#include "replay/capturable.h"
#include "replay/plan.h"

namespace polytrace::replay {

// The caller locks the pool.
class Captured {
 public:
  // What a graph would have built in: the addresses of weights, the strides of arguments, and the
  // settings by which cuBLAS and cuDNN round.
  using Premises = std::vector<int64_t>;
  static Premises premises_of(const Plan& plan, const Capturable& part,
                              const Plan::Registers& registers);

  // The plan must have run on this thread before, since libraries set themselves up on first use.
  Captured(std::shared_ptr<cuda::Pool> pool, const Plan& plan, const Capturable& part,
           std::span<const at::Tensor> arguments, const Plan::Registers& weights);

  // The results are new tensors, with the strides and the shared memory that the plan gives them.
  std::vector<at::Tensor> launch(std::span<const at::Tensor> arguments);

  // Besides those of the pool.
  size_t bytes() const;

 private:
  void copy_in(std::span<const at::Tensor> arguments);

  std::shared_ptr<cuda::Pool> pool_;
  std::vector<at::Tensor> arguments_;
  std::unique_ptr<cuda::Capture> graph_;  // goes first, and waits until the rest is idle
};

}  // namespace polytrace::replay
