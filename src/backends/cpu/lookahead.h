#pragma once

#include <cstdint>

#include "backends/cpu/elements.h"
#include "backends/cpu/integers.h"

namespace polytrace::cpu {

// Cache lines that the next stage will need. A matrix product fetches a few of them at each of its
// steps, so that waiting for memory overlaps with arithmetic.
class Lookahead {
 public:
  // Lines beyond `capacity` are left to the hardware.
  Lookahead(const void** storage, int64_t capacity)
      : next_(storage), end_(storage), limit_(storage + capacity) {}

  void add(Source first, int64_t count) {
    const int64_t lines =
        std::clamp<int64_t>(divide_up(count * size_of(first.type), kLineBytes), 0, limit_ - end_);
    for (int64_t line = 0; line < lines; ++line) end_[line] = first.bytes + line * kLineBytes;
    end_ += lines;
  }

  void spread_over(int64_t steps) { lines_per_step_ = divide_up(end_ - next_, steps); }

  void step() {
    if (next_ == end_) return;
    const void** stop = next_ + std::min(lines_per_step_, end_ - next_);
    for (; next_ != stop; ++next_) __builtin_prefetch(*next_, 0, 2);
  }

 private:
  const void** next_;
  const void** end_;
  const void** limit_;
  int64_t lines_per_step_ = 0;
};

}  // namespace polytrace::cpu
