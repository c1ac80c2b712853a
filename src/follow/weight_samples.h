// Notices a model that overwrites a large weight through a pointer while it runs, as one that
// streams its layers through one buffer does. Such a model's operations cannot be put off.
#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <unordered_map>

namespace polytrace::follow {

class WeightSamples {
 public:
  // An operation reads it now. Only the CPU's memory is sampled.
  void take(const at::Tensor& weight);
  // An operation is about to write to its memory, or to any.
  void forget(const at::Tensor& written);
  void forget_all() { samples_.clear(); }

  void look_again();
  bool saw_change() const { return saw_change_; }
  // Throws if one of them is not as it was when it was first read.
  void require_unchanged(std::span<const at::Tensor> tensors);

 private:
  struct Sample {
    c10::weak_intrusive_ptr<c10::StorageImpl> memory;
    size_t offset;
    size_t bytes;
    uint64_t hash = 0;
    c10::VariableVersion counter{c10::VariableVersion::DISABLED};  // which another thread may raise
    uint32_t version = 0;
  };

  static uint64_t hash_of(const Sample& sample);
  bool has_changed(const Sample& sample);

  std::unordered_multimap<const c10::StorageImpl*, Sample> samples_;
  bool saw_change_ = false;
};

}  // namespace polytrace::follow
