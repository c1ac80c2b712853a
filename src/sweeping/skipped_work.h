// The operations of a run without data. A model may keep a result, as it does a table that grows
// with its input, and that one has to get its values after all.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <map>
#include <set>
#include <span>
#include <vector>

namespace polytrace::sweeping {

// Of the tensors that may have no values. It lies above the key that watches, unless that is the
// same and so taken.
inline constexpr auto kMark = c10::DispatchKey::TESTING_ONLY_GenericMode;

// The same elements of the same memory.
at::Tensor with_keys(const at::Tensor& tensor, c10::DispatchKeySet keys);

class SkippedWork {
 public:
  // Each takes the values as they lie on the stack.
  void begin(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments);
  void end(std::span<const c10::IValue> results, bool is_huge);

  // Computes what has outlived the run. Throws std::runtime_error if that is too large.
  void make_up();

 private:
  struct Step {
    c10::OperatorHandle op;
    std::vector<c10::IValue> arguments;
    std::vector<at::Tensor> results;
    bool is_huge = false;
  };

  at::Tensor hold(const at::Tensor& tensor);

  std::vector<Step> steps_;
  std::map<const c10::StorageImpl*, size_t> holds_;  // of each memory, by `steps_`
  std::set<const c10::StorageImpl*> made_;
};

}  // namespace polytrace::sweeping
