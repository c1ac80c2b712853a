// Myers' difference algorithm.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace polytrace::cli {

// Time and memory grow with the number of edits, so the search stops here.
inline constexpr int kMaxEdits = 3000;

struct Alignment {
  std::vector<std::pair<int, int>> pairs;  // places of equal lines, ascending
  bool shortest = true;                    // If not, only a common start and end are paired.
};

Alignment align(std::span<const std::string> first, std::span<const std::string> second);

}  // namespace polytrace::cli
