#include "backends/cpu/arena.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <memory>

#include "backends/cpu/page_pool.h"
#include "backends/cpu/scratch.h"

namespace polytrace::cpu {
namespace {

const size_t kMachineBytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);

// As large as the machine's memory, and never destroyed: tensors may be freed during exit. It is
// made without the lock of a static's initialization, which a fork could leave held.
PagePool& pool() {
  static constinit std::atomic<PagePool*> instance = nullptr;
  PagePool* known = instance;
  if (known != nullptr) return *known;
  auto fresh = std::make_unique<PagePool>(kMachineBytes);
  return instance.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

}  // namespace

void* allocate_block(size_t bytes) {
  void* block = pool().allocate(bytes);
  return block != nullptr ? block : c10::alloc_cpu(bytes);
}

void release_block(void* block) {
  if (pool().contains(block)) {
    pool().release(block);
  } else {
    c10::free_cpu(block);
  }
}

at::Tensor arena_empty(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType dtype) {
  at::detail::check_size_nonnegative(sizes);
  const size_t bytes = at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(dtype));
  void* block = allocate_block(bytes);
  // A storage that is resized moves to the ordinary allocator.
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes,
                       c10::DataPtr(block, block, release_block, c10::kCPU), c10::GetCPUAllocator(),
                       /*resizable=*/true);
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

bool lives_in_arena(const at::Tensor& tensor) {
  return tensor.defined() && tensor.is_cpu() && tensor.has_storage() &&
         pool().contains(tensor.storage().data());
}

void trim_arena(size_t kept_bytes) { pool().trim(std::min(kept_bytes, kMachineBytes / 16)); }

size_t arena_resident_bytes() { return pool().resident_bytes(); }

}  // namespace polytrace::cpu
