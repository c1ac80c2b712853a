#include "follow/weight_samples.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>

#include "graph/hasher.h"

namespace polytrace::follow {
namespace {

constexpr size_t kPlaces = 16;
constexpr size_t kBytesInAPlace = 16;

const c10::StorageImpl* memory_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

uint32_t version_in(const c10::VariableVersion& counter) {
  return counter.enabled() ? counter.current_version() : 0;
}

size_t offset_of(const at::Tensor& tensor) { return tensor.storage_offset() * tensor.itemsize(); }

}  // namespace

uint64_t WeightSamples::hash_of(const Sample& sample) {
  const auto memory = sample.memory.lock();
  if (!memory) return sample.hash;
  if (memory->nbytes() < sample.offset + sample.bytes) return 0;
  const char* first = static_cast<const char*>(memory->data()) + sample.offset;
  std::array<char, kPlaces * kBytesInAPlace> taken{};
  for (size_t place = 0; place < kPlaces; ++place) {
    std::memcpy(&taken[place * kBytesInAPlace],
                first + (sample.bytes - kBytesInAPlace) * place / (kPlaces - 1), kBytesInAPlace);
  }
  return graph::hash_bytes({taken.data(), taken.size()});
}

bool WeightSamples::has_changed(const Sample& sample) {
  const bool differs =
      hash_of(sample) != sample.hash || version_in(sample.counter) != sample.version;
  saw_change_ |= differs;
  return differs;
}

void WeightSamples::take(const at::Tensor& weight) {
  Sample sample{
      weight.storage().getWeakStorageImpl(), offset_of(weight),
      at::detail::computeStorageNbytes(weight.sizes(), weight.strides(), weight.itemsize())};
  if (!weight.is_cpu() || sample.bytes < kBytesInAPlace) return;
  for (auto [known, end] = samples_.equal_range(memory_of(weight)); known != end; ++known) {
    if (known->second.offset != sample.offset || known->second.bytes != sample.bytes) continue;
    has_changed(known->second);
    return;
  }
  sample.hash = hash_of(sample);
  sample.counter = weight.unsafeGetTensorImpl()->version_counter();
  sample.version = version_in(sample.counter);
  samples_.emplace(memory_of(weight), std::move(sample));
}

void WeightSamples::forget(const at::Tensor& written) { samples_.erase(memory_of(written)); }

void WeightSamples::look_again() {
  for (const auto& [memory, sample] : samples_) has_changed(sample);
}

void WeightSamples::require_unchanged(std::span<const at::Tensor> tensors) {
  for (const at::Tensor& tensor : tensors) {
    for (auto [known, end] = samples_.equal_range(memory_of(tensor)); known != end; ++known) {
      if (known->second.offset != offset_of(tensor) || !has_changed(known->second)) continue;
      throw std::runtime_error(c10::str(
          "a weight of sizes ", tensor.sizes(), " was overwritten through a pointer while ",
          "polytrace had yet to read it. Later calls run eagerly; `copy_` would be seen"));
    }
  }
}

}  // namespace polytrace::follow
