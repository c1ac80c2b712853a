// Finds sizes by the conditions that they meet.
//
// Axes that no condition joins are gone through apart, so that a height, a width, a batch and a
// number of tokens make some 60,000 sizes to look at, and not 150 million.
#pragma once

#include <unordered_map>

#include "explore/space.h"

namespace polytrace::explore {

// The sizes that meet all of these conditions on a space's symbols.
using Region = std::vector<guards::Expr>;

inline constexpr size_t kMostRegions = 128;  // in one question

// A size is as small as the product of its values.
double bulk_of(const Size& size);

class Search {
 public:
  explicit Search(Space& space);

  // The smallest size that is `within`, and in none of `outside`.
  std::optional<Size> smallest(const Region& within, std::span<const Region> outside);
  // Wherever one step along an axis leads into or out of a region, the smallest two such sizes.
  // There is an example for each region, which gives the axes that play no part.
  std::vector<Size> boundaries(std::span<const Region> regions, std::span<const Size> examples);

  // Those that had too many sizes together, so that only some of their values are looked at.
  AxisSet sampled_axes() const { return sampled_; }
  // After the space was corrected.
  void forget() { known_.clear(); }

 private:
  using Bits = std::vector<uint64_t>;  // one for each size over some axes
  using Mask = __uint128_t;            // one bit for each region
  struct Condition {
    guards::Expr restated;
    AxisSet axes = 0;
    std::map<AxisSet, Bits> truth;  // over its own axes, and over groups that hold them
  };

  Condition& condition_for(const guards::Expr& given);
  size_t count_over(AxisSet axes) const;
  void thin_out(AxisSet axes, size_t most);
  std::vector<AxisSet> groups_for(const Region& one, std::span<const Region> others);
  template <class Visit>
  void for_each_size(AxisSet axes, Visit&& visit) const;
  const Bits& truth_of(Condition& condition, AxisSet axes);
  Bits truth_of(const Region& region, AxisSet group);
  std::vector<Mask> masks_over(AxisSet group, std::span<const Region> regions);

  Space& space_;
  std::vector<std::vector<int64_t>> values_;  // of each axis
  AxisSet sampled_ = 0;
  std::unordered_map<guards::Expr, Condition, guards::ExprHash> known_;
};

}  // namespace polytrace::explore
