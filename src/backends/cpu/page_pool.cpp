#include "backends/cpu/page_pool.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <mutex>

#include "backends/cpu/integers.h"

namespace polytrace::cpu {
namespace {

// One for all pools, since a handler for forks can be neither given an object nor removed.
constinit std::mutex pools_mutex;

// A child has only the thread that forked, so no other may hold the lock at that moment. Handlers
// that are registered first lock last, which suits a lock that is taken under any other.
__attribute__((constructor(101))) void lock_pools_across_forks() {
  const auto unlock = [] { pools_mutex.unlock(); };
  pthread_atfork([] { pools_mutex.lock(); }, unlock, unlock);
}

}  // namespace

PagePool::PagePool(size_t capacity) {
  // One page more, so that the base can sit on a huge page's boundary.
  size_t mapped = capacity + kPageBytes;
  void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return;
  madvise(start, mapped, MADV_HUGEPAGE);
  mapping_ = start;
  base_ = static_cast<std::byte*>(std::align(kPageBytes, capacity, start, mapped));
  capacity_ = capacity;
  free_.push_back({0, capacity});
}

PagePool::~PagePool() {
  if (mapping_ != nullptr) munmap(mapping_, capacity_ + kPageBytes);
}

// Each block follows a header of one alignment unit that holds its span.
void* PagePool::allocate(size_t bytes) {
  if (bytes >= capacity_) return nullptr;
  const size_t needed = kAlignment + round_up(std::max<size_t>(bytes, 1), kAlignment);
  const std::scoped_lock lock(pools_mutex);
  const auto fit = std::ranges::find_if(
      free_, [&](const Span& span) { return span.end - span.begin >= needed; });
  if (fit == free_.end()) return nullptr;

  const Span taken{fit->begin, fit->begin + needed};
  const size_t end_page = divide_up(taken.end, kPageBytes);
  if (touched_.size() < end_page) touched_.resize(end_page);
  for (size_t page = taken.begin / kPageBytes; page < end_page; ++page) touched_[page] = true;
  fit->begin = taken.end;
  if (fit->begin == fit->end) free_.erase(fit);
  std::memcpy(base_ + taken.begin, &taken, sizeof taken);
  return base_ + taken.begin + kAlignment;
}

void PagePool::release(void* block) {
  Span freed{};
  std::memcpy(&freed, static_cast<std::byte*>(block) - kAlignment, sizeof freed);
  const std::scoped_lock lock(pools_mutex);
  auto next = std::ranges::lower_bound(free_, freed.begin, {}, &Span::begin);
  if (next != free_.end() && next->begin == freed.end) {
    freed.end = next->end;
    next = free_.erase(next);
  }
  if (next != free_.begin() && std::prev(next)->end == freed.begin) {
    std::prev(next)->end = freed.end;
  } else {
    free_.insert(next, freed);
  }
}

bool PagePool::contains(const void* address) const {
  return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(base_) < capacity_;
}

void PagePool::trim(size_t kept_bytes) {
  const std::scoped_lock lock(pools_mutex);
  if (kept_bytes >= touched_.size() * kPageBytes) return;
  for (const Span& span : free_) {
    const size_t end_page = std::min(span.end / kPageBytes, touched_.size());
    for (size_t page = divide_up(std::max(span.begin, kept_bytes), kPageBytes); page < end_page;
         ++page) {
      if (touched_[page] && madvise(base_ + page * kPageBytes, kPageBytes, MADV_DONTNEED) == 0) {
        touched_[page] = false;
      }
    }
  }
  while (!touched_.empty() && !touched_.back()) touched_.pop_back();
}

size_t PagePool::resident_bytes() const {
  const std::scoped_lock lock(pools_mutex);
  return std::count(touched_.begin(), touched_.end(), true) * kPageBytes;
}

}  // namespace polytrace::cpu
