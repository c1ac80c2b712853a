#pragma once

#include <cstddef>
#include <vector>

namespace polytrace::cpu {

// An allocator over one lazily touched mapping, safe across threads and forks. It takes the lowest
// address that fits, so a repeated sequence of requests meets the pages that it touched before.
class PagePool {
 public:
  static constexpr size_t kAlignment = 64;
  static constexpr size_t kPageBytes = size_t{2} << 20;

  explicit PagePool(size_t capacity);
  ~PagePool();
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;

  // Null when no free span is large enough, or when the system refused the mapping.
  void* allocate(size_t bytes);
  void release(void* block);
  [[nodiscard]] bool contains(const void* address) const;

  // Hands back the wholly free pages that lie past the first `kept_bytes`.
  void trim(size_t kept_bytes);
  [[nodiscard]] size_t resident_bytes() const;

 private:
  struct Span {
    size_t begin;
    size_t end;
  };

  void* mapping_ = nullptr;
  std::byte* base_ = nullptr;
  size_t capacity_ = 0;
  std::vector<Span> free_;     // in order of address, never adjacent
  std::vector<bool> touched_;  // for each page, up to the last touched one
};

}  // namespace polytrace::cpu
