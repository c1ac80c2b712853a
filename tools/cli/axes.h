// The two sizes that vary in a map.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "shapes.h"
#include "verbs.h"

namespace polytrace::cli {

struct Axis {
  std::string input;
  int dimension = 0;

  bool operator==(const Axis&) const = default;
  // Empty if the entry has no such size.
  std::optional<int> symbol_in(const Call& call) const;
  std::string text() const { return input + ".size(" + std::to_string(dimension) + ")"; }
};

struct Axes {
  Axis down;
  Axis across;

  std::string text() const;
};

// Those that the options name, and otherwise a picture's sides or the lengths of sequences.
Axes choose_axes(const std::vector<Stored>& entries, const MapOptions& options);

}  // namespace polytrace::cli
