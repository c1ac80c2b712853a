#include "explore/search.h"

#include <algorithm>
#include <bit>
#include <random>
#include <tuple>

#include "guards/guard_set.h"

namespace polytrace::explore {
namespace {

constexpr size_t kMostSizesInAGroup = size_t{1} << 22;
constexpr size_t kMostIrregularSizes = 4096;  // each is a call of `inputs`
constexpr size_t kWordBits = 64;

bool is_set(const std::vector<uint64_t>& bits, size_t index) {
  return (bits[index / kWordBits] >> index % kWordBits & 1) != 0;
}

Size merged(Size size, const Size& other, AxisSet axes_of_other) {
  for (size_t axis = 0; axis < size.values.size(); ++axis) {
    if (has_axis(axes_of_other, axis)) size.values[axis] = other[axis];
  }
  return size;
}

template <class Key>
void keep_smaller(std::map<Key, Size>& smallest, const Key& key, const Size& size) {
  Size& kept = smallest.try_emplace(key, size).first->second;
  if (bulk_of(size) < bulk_of(kept)) kept = size;
}

}  // namespace

double bulk_of(const Size& size) {
  double product = 1;
  for (const int64_t value : size.values) product *= std::max(static_cast<double>(value), 0.5);
  return product;
}

Search::Search(Space& space) : space_(space) {
  for (const Axis& axis : space.axes()) values_.push_back(axis.values);
}

Search::Condition& Search::condition_for(const guards::Expr& given) {
  const auto [known, is_new] = known_.try_emplace(given);
  Condition& condition = known->second;
  if (!is_new) return condition;
  condition.restated = space_.restate(given);
  condition.axes = space_.axes_of(condition.restated);
  thin_out(space_.irregular_axes_of(condition.restated), kMostIrregularSizes);
  return condition;
}

size_t Search::count_over(AxisSet axes) const {
  size_t count = 1;
  for (size_t axis = 0; axis < values_.size(); ++axis) {
    if (has_axis(axes, axis))
      count = std::min(count * values_[axis].size(), 2 * kMostSizesInAGroup);
  }
  return count;
}

// Keeps the lowest values of the longest axis, and a seeded choice of the rest.
void Search::thin_out(AxisSet axes, size_t most) {
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed)
  while (count_over(axes) > most) {
    size_t longest = std::countr_zero(axes);
    for (size_t axis = 0; axis < values_.size(); ++axis) {
      if (has_axis(axes, axis) && values_[axis].size() > values_[longest].size()) longest = axis;
    }
    std::vector<int64_t>& values = values_[longest];
    const int64_t last_kept = values[std::min<size_t>(values.size() / 4, 16)];
    std::erase_if(values, [&](int64_t value) { return value > last_kept && random() % 8 == 0; });
    sampled_ |= 1U << longest;
    for (auto& [given, condition] : known_) condition.truth.clear();
  }
}

// The first has no axis, and is for the conditions that have none.
std::vector<AxisSet> Search::groups_for(const Region& one, std::span<const Region> others) {
  std::vector<AxisSet> groups{0};
  for (size_t axis = 0; axis < values_.size(); ++axis) groups.push_back(1U << axis);
  const auto join = [&](const guards::Expr& given) {
    const AxisSet axes = condition_for(given).axes;
    AxisSet joint = 0;
    for (const AxisSet group : groups) joint |= (group & axes) != 0 ? group : 0;
    if (std::erase_if(groups, [&](AxisSet group) { return (group & axes) != 0; }) != 0)
      groups.push_back(joint);
  };
  std::ranges::for_each(one, join);
  for (const Region& region : others) std::ranges::for_each(region, join);
  for (const AxisSet group : groups) thin_out(group, kMostSizesInAGroup);
  return groups;
}

// Gives each size with its number, and with its position on each axis. The last axis runs fastest,
// and those that are left out stay at their first value.
template <class Visit>
void Search::for_each_size(AxisSet axes, Visit&& visit) const {
  Size size;
  for (const auto& values : values_) size.values.push_back(values[0]);
  std::vector<size_t> positions(values_.size());
  for (size_t index = 0, count = count_over(axes); index < count; ++index) {
    visit(index, std::as_const(size), std::as_const(positions));
    for (size_t axis = values_.size(); axis-- > 0;) {
      if (!has_axis(axes, axis)) continue;
      if (++positions[axis] == values_[axis].size()) positions[axis] = 0;
      size.values[axis] = values_[axis][positions[axis]];
      if (positions[axis] != 0) break;
    }
  }
}

const Search::Bits& Search::truth_of(Condition& condition, AxisSet axes) {
  if (const auto known = condition.truth.find(axes); known != condition.truth.end())
    return known->second;
  Bits bits(count_over(axes) / kWordBits + 1);
  const auto set = [&](size_t index, bool holds) {
    bits[index / kWordBits] |= uint64_t{holds} << index % kWordBits;
  };
  if (axes == condition.axes) {
    const guards::Guard guard{condition.restated};
    const std::vector<size_t> used = symbols_in(guard.condition);
    std::vector<int64_t> symbols(space_.symbol_count());
    for_each_size(axes, [&](size_t index, const Size& size, const auto& /*positions*/) {
      for (const size_t symbol : used) symbols[symbol] = space_.value_of(symbol, size);
      set(index, guards::first_broken({&guard, 1}, symbols) == nullptr);
    });
  } else {
    const Bits& own = truth_of(condition, condition.axes);
    for_each_size(axes, [&](size_t index, const Size& /*size*/, const auto& positions) {
      size_t own_index = 0;
      for (size_t axis = 0; axis < values_.size(); ++axis) {
        if (has_axis(condition.axes, axis))
          own_index = own_index * values_[axis].size() + positions[axis];
      }
      set(index, is_set(own, own_index));
    });
  }
  return condition.truth[axes] = std::move(bits);
}

// Of those of its conditions that belong to the group.
Search::Bits Search::truth_of(const Region& region, AxisSet group) {
  Bits all(count_over(group) / kWordBits + 1, ~uint64_t{0});
  for (const guards::Expr& given : region) {
    Condition& condition = condition_for(given);
    if ((condition.axes & group) == 0 && condition.axes != group) continue;
    std::ranges::transform(all, truth_of(condition, group), all.begin(), std::bit_and());
  }
  return all;
}

std::vector<Search::Mask> Search::masks_over(AxisSet group, std::span<const Region> regions) {
  std::vector<Mask> masks(count_over(group));
  for (size_t region = 0; region < regions.size(); ++region) {
    const Bits bits = truth_of(regions[region], group);
    for (size_t word = 0; word < bits.size(); ++word) {
      for (uint64_t left = bits[word]; left != 0; left &= left - 1) {
        const size_t index = word * kWordBits + std::countr_zero(left);
        if (index < masks.size()) masks[index] |= Mask{1} << region;
      }
    }
  }
  return masks;
}

std::optional<Size> Search::smallest(const Region& within, std::span<const Region> outside) {
  // By the regions that the groups so far leave possible.
  std::map<Mask, Size> so_far{{~Mask{0}, {}}};
  so_far.begin()->second.values.resize(values_.size(), 1);
  for (const AxisSet group : groups_for(within, outside)) {
    const Bits wanted = truth_of(within, group);
    const std::vector<Mask> masks = masks_over(group, outside);
    std::map<Mask, Size> in_group;
    for_each_size(group, [&](size_t index, const Size& size, const auto& /*positions*/) {
      if (is_set(wanted, index)) keep_smaller(in_group, masks[index], size);
    });
    std::map<Mask, Size> together;
    for (const auto& [earlier_mask, earlier] : so_far) {
      for (const auto& [mask, size] : in_group)
        keep_smaller(together, earlier_mask & mask, merged(earlier, size, group));
    }
    so_far = std::move(together);
  }
  const auto found = so_far.find(0);
  return found == so_far.end() ? std::nullopt : std::optional(found->second);
}

std::vector<Size> Search::boundaries(std::span<const Region> regions,
                                     std::span<const Size> examples) {
  std::vector<Size> sizes;
  for (const AxisSet group : groups_for({}, regions)) {
    const std::vector<Mask> masks = masks_over(group, regions);
    std::map<std::tuple<Mask, Mask, size_t>, Size> before_steps;
    for_each_size(group, [&](size_t index, const Size& size, const auto& positions) {
      for (size_t axis = values_.size(), stride = 1; axis-- > 0;) {
        if (!has_axis(group, axis)) continue;
        if (positions[axis] + 1 < values_[axis].size() && masks[index] != masks[index + stride])
          keep_smaller(before_steps, {masks[index], masks[index + stride], axis}, size);
        stride *= values_[axis].size();
      }
    });
    for (const auto& [step, before] : before_steps) {
      const auto& [from, to, axis] = step;
      size_t region = 0;
      while (((from ^ to) >> region & 1) == 0) ++region;
      Size size = merged(examples[region], before, group);
      sizes.push_back(size);
      size.values[axis] = *std::ranges::upper_bound(values_[axis], size[axis]);
      sizes.push_back(std::move(size));
    }
  }
  return sizes;
}

}  // namespace polytrace::explore
