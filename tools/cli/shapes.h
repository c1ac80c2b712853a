// Shapes as people type them, and what an entry makes of them.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "catalog.h"

namespace polytrace::cli {

struct Shape {
  std::string input;  // Empty for the first one.
  std::vector<int64_t> sizes;
};

// "sample=2x4x8x8", "sample=[2, 4, 8, 8]", or "timestep=" for a scalar.
Shape parse_shape(const std::string& text);
// Also checks that some entry has each input, and that none is given twice.
std::vector<Shape> parse_shapes(const std::vector<std::string>& texts,
                                const std::vector<Stored>& entries);

// Completes a few given sizes to a whole call of one entry. The others are those of its example,
// unless an equality among its guards ties them to a given one.
class Call {
 public:
  explicit Call(const graph::Specialization& specialization);

  // The symbol of the input's first size, and its rank.
  std::optional<std::pair<int, int>> find_input(const std::string& name) const;
  // Says why not if the entry has no such input.
  std::optional<std::string> give(const Shape& shape);
  void give(int symbol, int64_t size);
  std::vector<int64_t> sizes() const;

 private:
  struct Tie {
    guards::Expr equality;
    std::vector<int> symbols;
    std::vector<std::pair<int, int>> twins;  // equal in the example, and free to grow together
  };

  void collect_ties(const guards::Expr& condition);

  const graph::Specialization* specialization_;
  std::vector<int64_t> sizes_;
  std::vector<bool> given_;
  std::vector<Tie> ties_;
};

}  // namespace polytrace::cli
