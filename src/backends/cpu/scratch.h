// The arena's memory for code that includes no libtorch header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace polytrace::cpu {

// Aligned to a cache line. From the ordinary CPU allocator when the arena is full.
void* allocate_block(size_t bytes);
void release_block(void* block);

// Uninitialized working memory.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count) : block_(allocate_block(count * sizeof(T)), release_block) {}

  [[nodiscard]] T* data() const { return static_cast<T*>(block_.get()); }

 private:
  std::unique_ptr<void, void (*)(void*)> block_;
};

}  // namespace polytrace::cpu
