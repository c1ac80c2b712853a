// Cuts a convolution's output into square tiles, and groups those into chunks.
//
// The frames of a video form stacks, in which each sample sees the frames of the one before, moved
// on by one. A chunk has the same spots of each sample in a stack, so that they can share what is
// made of a frame. Other samples are stacks of one.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/convolution.h"
#include "backends/cpu/integers.h"

namespace polytrace::cpu {

// Counted in tiles.
struct Place {
  int64_t sample;
  int64_t y;
  int64_t x;
};

using Tiles = std::span<const Place>;

struct Chunk {
  int64_t spots;
  std::vector<Place> tiles;  // [sample of the stack, spot]
};

// The part of a tile that lies within the output.
struct Footprint {
  int64_t pixel;  // its first, counted through the batch
  int64_t rows;
  int64_t columns;
};

class Tiling {
 public:
  Tiling(const Convolution& conv, int64_t side);

  [[nodiscard]] int64_t tiles() const { return samples_ * down_ * across_; }
  [[nodiscard]] int64_t across() const { return across_; }
  // The samples in each stack.
  [[nodiscard]] int64_t stack() const { return stack_; }
  // The tiles of the stacks' first samples.
  [[nodiscard]] int64_t spots() const { return tiles() / stack_; }

  [[nodiscard]] Chunk chunk_of(Range spots) const;

  [[nodiscard]] Place locate(int64_t tile) const {
    return {tile / across_ / down_, tile / across_ % down_, tile % across_};
  }

  [[nodiscard]] int64_t index_of(const Place& place) const {
    return (place.sample * down_ + place.y) * across_ + place.x;
  }

  [[nodiscard]] Footprint footprint(const Place& place) const {
    const int64_t y = place.y * side_;
    const int64_t x = place.x * side_;
    return {(place.sample * height_ + y) * width_ + x, std::min(side_, height_ - y),
            std::min(side_, width_ - x)};
  }

 private:
  int64_t side_;
  int64_t samples_;
  int64_t height_;
  int64_t width_;
  int64_t down_;
  int64_t across_;
  int64_t stack_;
};

}  // namespace polytrace::cpu
