// The CUDA graphs of one wrapped function: when each is captured, evicted and given up.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>

#include "replay/plan.h"

namespace polytrace::cuda {
class Pool;
}

namespace polytrace::replay {

class CaptureCache {
 public:
  // A plan's place here. Its holder owns the graph, and the graphs own their device's pool, so
  // both are freed with the last binding and without this cache's lock.
  struct Slot;

  CaptureCache(size_t most_graphs, double share_of_memory)
      : most_graphs_(most_graphs), share_of_memory_(share_of_memory) {}

  // They all keep to the one share of memory.
  void allow_more(size_t graphs) { most_graphs_ += graphs; }
  // Null for a plan that can never be captured. The plan must outlive its slot.
  std::shared_ptr<Slot> admit(const Plan& plan);
  // Launches the plan's graph if it has one. Otherwise runs the plan, and may then capture it.
  std::vector<c10::IValue> run(const std::shared_ptr<Slot>& slot, const Run& run);

  // Empty unless there was a plan on a CUDA device.
  std::string explain() const;

 private:
  void capture(const std::shared_ptr<Slot>& slot, std::span<const at::Tensor> arguments,
               const Plan::Registers& weights);
  // Those that have a graph, the most recently used first.
  std::vector<std::shared_ptr<Slot>> holders();
  void note_obstacle(std::string_view obstacle);

  std::atomic<size_t> most_graphs_;
  const double share_of_memory_;

  std::mutex mutex_;  // for the three below, every slot and the pools
  std::vector<std::weak_ptr<Slot>> slots_;
  std::unordered_map<c10::Device, std::weak_ptr<cuda::Pool>> pools_;
  int64_t clock_ = 0;

  const std::shared_ptr<const int> token_ = std::make_shared<int>();  // each graph holds a copy
  std::atomic<int64_t> captures_ = 0;
  std::atomic<int64_t> launches_ = 0;
  mutable std::mutex obstacles_mutex_;
  std::set<std::string> obstacles_;
};

}  // namespace polytrace::replay
