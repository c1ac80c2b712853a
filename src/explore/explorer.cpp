#include "explore/explorer.h"

#include <algorithm>
#include <array>
#include <random>
#include <set>

#include "explore/wording.h"

namespace polytrace::explore {
namespace {

using guards::Expr;
using guards::Guard;

// Sides are commonly asked to be multiples of these.
constexpr std::array<int64_t, 6> kFactors{2, 4, 16, 64, 3, 14};
constexpr int64_t kLongAxis = 32;  // the least that a side reaches
constexpr size_t kNeighbours = 8;
constexpr size_t kMostBoundarySizes = 256;

// How many other sizes must fare alike. Models often reject sizes by a rule, and seldom fall back
// so.
size_t attempts_after(Hole::Kind kind) {
  if (kind == Hole::Kind::Unexplored) return 0;
  return kind == Hole::Kind::Rejected ? 96 : 3;
}

Region conditions_of(std::span<const Guard> guards) {
  Region region;
  for (const Guard& guard : guards) region.push_back(guard.condition);
  return region;
}

Region operator+(Region region, const Region& more) {
  region.insert(region.end(), more.begin(), more.end());
  return region;
}

Size example_in(const Ranges& axes) {
  Size size;
  for (const Axis& axis : axes) size.values.push_back(axis.example);
  return size;
}

}  // namespace

Explorer::Explorer(Space& space, Runner runner, const std::string& model)
    : space_(space), runner_(std::move(runner)), progress_("Exploring " + model), search_(space) {
  find_first_branch();
  while (const auto size = search_.smallest({}, known_regions())) {
    if (is_at_limit()) {
      stop_at(*size);
      break;
    }
    if (!yields_branch(*size)) examine_gap(*size);
  }
}

const Outcome& Explorer::run(const Size& size) {
  if (const auto known = outcomes_.find(size); known != outcomes_.end()) return known->second;
  progress_.show("at " + size_name(size) + ": " + std::to_string(branches_.size()) +
                 " sets of guards from " + std::to_string(outcomes_.size()) + " sizes");
  return outcomes_[size] = runner_(size);
}

bool Explorer::yields_branch(const Size& size) {
  const Outcome& outcome = run(size);
  if (!outcome.is_hole) add_branch(size, outcome);
  return !outcome.is_hole;
}

void Explorer::add_branch(const Size& size, const Outcome& outcome) {
  if (space_.correct(size, outcome.sizes)) search_.forget();
  is_full_ = outcome.is_last;
  names_ = outcome.symbol_names;
  names_.resize(space_.symbol_count() - space_.axes().size());
  for (const Axis& axis : space_.axes()) names_.push_back(axis.name);

  Branch branch{size};
  for (const Expr& condition : only(size, space_.form_axes()))
    branch.guards.push_back({condition, "an argument other than a tensor"});
  for (int symbol = 0; symbol < std::ssize(outcome.sizes); ++symbol) {
    if (outcome.sizes[symbol] > 0)
      branch.guards.push_back({guards::le(1, Expr::symbol(symbol)), "an empty input"});
  }
  branch.guards.insert(branch.guards.end(), outcome.guards.begin(), outcome.guards.end());
  // Or else the same size would be found again and again.
  if (outcome.sizes.size() + space_.axes().size() != space_.symbol_count() ||
      !contains(conditions_of(branch.guards), size)) {
    branch.guards.clear();
    for (const Expr& condition : only(size))
      branch.guards.push_back({condition, "inputs gives other sizes in each call"});
  }
  branches_.push_back(std::move(branch));
  std::erase_if(gaps_, [&](const Gap& gap) { return contains(gap.region, size); });
}

// Goes up the diagonal of the long axes, since there are no guards to go by yet.
void Explorer::find_first_branch() {
  const Ranges& axes = space_.axes();
  const Size example = example_in(axes);
  if (yields_branch(example)) return;
  const Outcome& first = run(example);
  const size_t last_run = 1 + attempts_after(first.kind);
  for (int64_t side = 1; side <= 512 && outcomes_.size() < last_run; ++side) {
    if (side > kLongAxis && side % 8 != 0 && side % 14 != 0) continue;
    Size size = example;
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      const std::vector<int64_t>& values = axes[axis].values;
      const auto next = std::ranges::lower_bound(values, side);
      const bool is_free = axes[axis].example == values.front() && values.back() >= kLongAxis;
      if (is_free && next != values.end()) size.values[axis] = *next;
    }
    if (yields_branch(size)) return;
  }
  if (finds_branch_in({}, example, attempts_after(first.kind) / 2)) return;
  gaps_.push_back({{example, first.reason, first.kind}, {}});
}

void Explorer::examine_gap(const Size& size) {
  const Outcome& outcome = run(size);
  Region region;
  for (const Branch& branch : branches_) {
    const Guard* broken = first_broken(branch, size);
    if (broken == nullptr) continue;
    for (const Guard& guard : std::span(branch.guards.data(), broken + 1)) {
      const Expr condition = &guard == broken ? negation(guard.condition) : guard.condition;
      if (std::ranges::count(region, condition) == 0) region.push_back(condition);
    }
  }
  if (!contains(region, size)) region = only(size);
  if (finds_branch_in(region, size, attempts_after(outcome.kind))) return;
  const Guard* broken = first_broken(nearest_to(size), size);
  gaps_.push_back({{size, outcome.reason, outcome.kind},
                   std::move(region),
                   broken == nullptr ? "" : to_string(*broken, names_)});
}

// `size` lies in the region, and has no guards.
bool Explorer::finds_branch_in(const Region& region, const Size& size, size_t attempts) {
  const Ranges& axes = space_.axes();
  const size_t last_run = outcomes_.size() + attempts;
  const std::vector<Region> known = known_regions();
  const auto next_in = [&](const Region& part) {
    const bool may_run = outcomes_.size() < last_run && !is_at_limit();
    return may_run ? search_.smallest(region + part, known) : std::nullopt;
  };
  const auto finds_in = [&](const Region& part) {
    const auto found = next_in(part);
    return found && yields_branch(*found);
  };

  // The size may fail on a later guard than the one that sets the region apart, or be too small.
  Region others;
  Region no_smaller;
  AxisSet deciding = 0;
  if (has_branches()) {
    const Branch& nearest = nearest_to(size);
    for (size_t axis = 0; axis < axes.size(); ++axis)
      no_smaller.push_back(le(nearest.example[axis], space_.symbol_of(axis)));
    if (const Guard* broken = first_broken(nearest, size)) {
      others = conditions_of({broken + 1, std::to_address(nearest.guards.end())});
      deciding = space_.axes_of(broken->condition);
    }
  }
  if (!next_in(others)) others.clear();
  if (finds_in(others) || finds_in(others + no_smaller)) return true;

  const auto multiple = [&](size_t axis, int64_t factor) {
    return eq(mod(space_.symbol_of(axis), factor), 0);
  };
  for (size_t axis = 0; axis < axes.size(); ++axis) {
    const bool decides = has_axis(deciding, axis) || !has_branches();
    int64_t passed = size[axis];
    for (size_t step = 0; step < (decides ? kNeighbours : 1);) {
      const Region beyond{lt(passed, space_.symbol_of(axis))};
      const auto found = next_in(decides ? others + beyond : beyond);
      if (!found) break;
      step += outcomes_.contains(*found) ? 0 : 1;
      if (yields_branch(*found)) return true;
      passed = (*found)[axis];
    }
    if (finds_in({multiple(axis, 16)})) return true;
  }
  return std::ranges::any_of(kFactors, [&](int64_t factor) {
    Region round;
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      const bool is_side = axes[axis].values.front() > 1 && axes[axis].values.back() >= kLongAxis;
      round.push_back(is_side ? multiple(axis, factor) : eq(space_.symbol_of(axis), size[axis]));
    }
    return finds_in(round);
  });
}

// The guard that keeps splitting is on the line at which the size leaves most branches.
void Explorer::stop_at(const Size& size) {
  std::map<std::string, size_t> counts;
  const Guard* splitting = nullptr;
  for (const Branch& branch : branches_) {
    const Guard* broken = first_broken(branch, size);
    if (broken == nullptr) continue;
    const size_t count = ++counts[broken->source];
    if (splitting == nullptr || count > counts[splitting->source]) splitting = broken;
  }
  const bool has_room = !is_full_ && branches_.size() < kMostBranches;
  std::string reason = "exploring stopped at its limit of ";
  if (!has_room) {
    reason += std::to_string(kMostBranches) + " specializations";
  } else if (outcomes_.size() >= kMostRuns) {
    reason += std::to_string(kMostRuns) + " runs";
  } else {
    reason += std::to_string(kMostRegions - kMostBranches) + " holes";
  }
  if (splitting != nullptr)
    reason += ". The guard that keeps splitting is " + to_string(*splitting, names_);
  limit_ = {size, reason + ". Give narrower ranges, or the sizes", Hole::Kind::Unexplored};
}

bool Explorer::is_at_limit() const {
  return is_full_ || branches_.size() >= kMostBranches || outcomes_.size() >= kMostRuns ||
         gaps_.size() >= kMostRegions - kMostBranches;
}

std::vector<Region> Explorer::known_regions() const {
  std::vector<Region> regions;
  regions.reserve(branches_.size() + gaps_.size());
  for (const Branch& branch : branches_) regions.push_back(conditions_of(branch.guards));
  for (const Gap& gap : gaps_) regions.push_back(gap.region);
  return regions;
}

// The one that it follows furthest.
const Explorer::Branch& Explorer::nearest_to(const Size& size) {
  return *std::ranges::max_element(branches_, {}, [&](const Branch& branch) {
    const Guard* broken = first_broken(branch, size);
    return broken == nullptr ? -1 : broken - branch.guards.data();
  });
}

const Guard* Explorer::first_broken(const Branch& branch, const Size& size) {
  return guards::first_broken(branch.guards, space_.symbols_at(size));
}

bool Explorer::contains(const Region& region, const Size& size) {
  const std::vector<int64_t> symbols = space_.symbols_at(size);
  return std::ranges::all_of(region, [&](const Expr& condition) {
    const Guard guard{space_.restate(condition)};
    return guards::first_broken({&guard, 1}, symbols) == nullptr;
  });
}

Region Explorer::only(const Size& size, AxisSet axes) const {
  Region region;
  for (size_t axis = 0; axis < size.values.size(); ++axis) {
    if (has_axis(axes, axis)) region.push_back(eq(space_.symbol_of(axis), size[axis]));
  }
  return region;
}

std::vector<Hole> Explorer::holes() {
  std::vector<Hole> holes = space_.holes();
  std::set<std::pair<Hole::Kind, std::string>> told;
  for (const auto& [hole, region, guard] : gaps_) {
    if (!told.emplace(hole.kind, guard).second) continue;
    holes.push_back(hole);
    if (!guard.empty()) holes.back().reason += "; likewise at others that break the guard " + guard;
  }
  // An operation may reject what its guards admit, as pooling does an input smaller than its
  // window.
  const auto stray = std::ranges::find_if(outcomes_, [&](const auto& ran) {
    return ran.second.is_hole && std::ranges::none_of(gaps_, [&](const Gap& gap) {
             return contains(gap.region, ran.first);
           });
  });
  if (stray != outcomes_.end() && !(limit_ && limit_->size == stray->first))
    holes.push_back({stray->first, stray->second.reason, stray->second.kind});
  if (limit_) holes.push_back(*limit_);
  std::vector<std::string> sampled;
  Size corner;
  for (const Axis& axis : space_.axes()) {
    if (has_axis(search_.sampled_axes(), corner.values.size())) sampled.push_back(axis.name);
    corner.values.push_back(axis.values.back());
  }
  if (!sampled.empty()) {
    holes.push_back({corner,
                     "there are too many sizes to hold each against the guards, so only some " +
                         ("values of " + joined(sampled, " and ") + " were. Give narrower ranges"),
                     Hole::Kind::Unexplored});
  }
  return holes;
}

// A subject may have baked in any size, so this differs from the example on every axis that can,
// and by another amount on each.
Size Explorer::another_in(const Branch& branch) {
  const Region region = conditions_of(branch.guards);
  Size size = branch.example;
  for (size_t axis = 0; axis < size.values.size(); ++axis) {
    const int64_t least = size[axis] + (axis == 1 ? 3 : 1);
    const Region line = region + only(size, ~(1U << axis));
    auto found = search_.smallest(line + Region{le(least, space_.symbol_of(axis))}, {});
    if (!found) found = search_.smallest(line + Region{ne(size[axis], space_.symbol_of(axis))}, {});
    if (found) size = *found;
  }
  return size;
}

std::vector<Size> Explorer::telling_sizes() {
  std::vector<Size> examples;
  std::set<Size> sizes;
  for (const Branch& branch : branches_) {
    examples.push_back(branch.example);
    sizes.insert(another_in(branch));
  }
  for (const Gap& gap : gaps_) examples.push_back(gap.hole.size);
  std::vector<Size> sides = search_.boundaries(known_regions(), examples);
  std::ranges::stable_sort(sides, {}, bulk_of);
  const size_t most = sizes.size() + kMostBoundarySizes;
  for (size_t i = 0; i < sides.size() && sizes.size() < most; ++i) sizes.insert(sides[i]);
  sizes.insert(examples.begin(), examples.end());
  sizes.erase(examples[0]);
  examples.resize(1);
  examples.insert(examples.end(), sizes.begin(), sizes.end());
  return examples;
}

std::vector<Size> Explorer::crossings_with(const Explorer& other) {
  std::vector<Size> sizes;
  if (branches_.size() < 2 || other.branches_.size() < 2) return sizes;
  for (size_t i = 0; i < std::min(branches_.size() * other.branches_.size(), kMostBoundarySizes);
       ++i) {
    const Region both = conditions_of(branches_[i % branches_.size()].guards) +
                        conditions_of(other.branches_[i / branches_.size()].guards);
    if (const auto size = search_.smallest(both, {})) sizes.push_back(*size);
  }
  return sizes;
}

std::vector<Size> Explorer::scattered_sizes(size_t count) const {
  constexpr double kTimesTheExample = 32;
  constexpr int kDraws = 4096;
  const Ranges& axes = space_.axes();
  const Size example = has_branches() ? branches_[0].example : example_in(axes);
  std::vector<Size> sizes(axes.size(), example);
  for (size_t axis = 0; axis < axes.size(); ++axis)
    sizes[axis].values[axis] = axes[axis].values.back();
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed)
  for (int draw = 0; draw < kDraws && sizes.size() < axes.size() + count; ++draw) {
    Size size;
    for (const Axis& axis : axes) size.values.push_back(axis.values[random() % axis.values.size()]);
    if (bulk_of(size) <= kTimesTheExample * bulk_of(example)) sizes.push_back(std::move(size));
  }
  return sizes;
}

}  // namespace polytrace::explore
