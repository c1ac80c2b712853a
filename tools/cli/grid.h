// A map of sizes, and its two drawings.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace polytrace::cli {

struct Grid {
  // The sizes that one graph serves.
  struct Region {
    uint64_t graph_hash = 0;
    std::vector<std::string> entry_ids;
    size_t cells = 0;
  };
  static constexpr int kHole = -1;

  std::string title;
  std::vector<int64_t> heights;
  std::vector<int64_t> widths;
  std::vector<std::vector<int>> rows;  // places in `regions`
  std::vector<Region> regions;
  size_t holes = 0;
};

void print_grid(const Grid& grid);
std::string grid_svg(const Grid& grid);

}  // namespace polytrace::cli
