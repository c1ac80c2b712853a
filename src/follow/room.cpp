#include "follow/room.h"

#include <sys/mman.h>

#include "backends/cuda/driver.h"

namespace polytrace::follow {
namespace {

constexpr size_t kResultsOfScratch = 8;
constexpr size_t kSpareBytes = size_t{32} << 20;

// The limits that an allocation meets hold for a mapping too, which costs nothing while untouched.
bool can_map(size_t bytes) {
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return false;
  munmap(mapping, bytes);
  return true;
}

}  // namespace

bool Room::is_left_for(c10::Device device, size_t result_bytes, size_t live_bytes) {
  const size_t bytes = kResultsOfScratch * result_bytes + live_bytes + kSpareBytes;
  if (bytes <= known_bytes_) return true;
  // Asking a GPU's allocator would leave it holding the memory.
  if (cuda::Driver* driver = cuda::driver_for(device))
    return result_bytes < 2 * kSpareBytes || bytes <= driver->memory_bytes(device);
  if (!can_map(bytes + kSpareBytes)) return false;
  known_bytes_ = bytes + kSpareBytes;
  return true;
}

}  // namespace polytrace::follow
