#include "backends/cpu/tiling.h"

#include <numeric>

namespace polytrace::cpu {
namespace {

// All stacks are equally high.
int64_t stack_height(const Convolution& conv) {
  constexpr int64_t kMostStacked = 8;
  // Each tap gets products of its own, which few channels would not fill.
  if (conv.time.taps == 1 || conv.frame_channels() < 2 * kLineFloats) return 1;
  int64_t common = conv.batch;
  for (int64_t sample = 1; sample < conv.batch; ++sample) {
    for (int64_t tap = 1; tap < conv.time.taps; ++tap) {
      if (conv.frame(sample, tap - 1).bytes != conv.frame(sample - 1, tap).bytes)
        common = std::gcd(common, sample);
    }
  }
  int64_t height = std::min(common, kMostStacked);
  while (common % height != 0) --height;
  return height;
}

}  // namespace

Tiling::Tiling(const Convolution& conv, int64_t side)
    : side_(side),
      samples_(conv.batch),
      height_(conv.y.output),
      width_(conv.x.output),
      down_(divide_up(height_, side)),
      across_(divide_up(width_, side)),
      stack_(stack_height(conv)) {}

Chunk Tiling::chunk_of(Range spots) const {
  Chunk chunk{spots.count, std::vector<Place>(stack_ * spots.count)};
  Place spot = locate(spots.first);
  for (int64_t i = 0; i < spots.count; ++i) {
    for (int64_t level = 0; level < stack_; ++level)
      chunk.tiles[level * spots.count + i] = {spot.sample * stack_ + level, spot.y, spot.x};
    if (++spot.x < across_) continue;
    spot = spot.y + 1 < down_ ? Place{spot.sample, spot.y + 1, 0} : Place{spot.sample + 1, 0, 0};
  }
  return chunk;
}

}  // namespace polytrace::cpu
