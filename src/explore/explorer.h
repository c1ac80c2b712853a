// Runs a model at the smallest size that no guards admit, until there is none in the ranges.
#pragma once

#include "explore/progress.h"
#include "explore/search.h"
#include "guards/guard_set.h"

namespace polytrace::explore {

inline constexpr size_t kMostBranches = 64;
inline constexpr size_t kMostRuns = 512;

// What came of running the model at one size.
struct Outcome {
  static Outcome hole(Hole::Kind kind, std::string reason) {
    return {true, kind, std::move(reason)};
  }

  bool is_hole = false;
  Hole::Kind kind = Hole::Kind::FellBack;  // of a hole
  std::string reason;                      // of a hole
  std::vector<guards::Guard> guards;
  std::vector<int64_t> sizes;  // of its tensors
  std::vector<std::string> symbol_names;
  bool is_last = false;  // there is no room for more guards
};
using Runner = std::function<Outcome(const Size&)>;

class Explorer {
 public:
  // Explores, and lets the runner's errors through.
  Explorer(Space& space, Runner runner, const std::string& model);

  bool has_branches() const { return !branches_.empty(); }
  // What has no guards, and why.
  std::vector<Hole> holes();
  // Two of each branch, one of each hole, and both sides of each boundary. The first that ran comes
  // first.
  std::vector<Size> telling_sizes();
  // The smallest size at which each branch meets each of another's over the same inputs.
  std::vector<Size> crossings_with(const Explorer& other);
  // For what guards cannot show: the top of each axis, and so many seeded sizes that are not large.
  std::vector<Size> scattered_sizes(size_t count) const;

 private:
  struct Branch {
    Size example;
    std::vector<guards::Guard> guards;  // with what they take for granted
  };
  // A run without guards says nothing of other sizes. It is taken to stand for those that leave the
  // known branches at the same guards, once several of them have fared alike.
  struct Gap {
    Hole hole;
    Region region;
    std::string guard;  // that it breaks
  };

  const Outcome& run(const Size& size);
  bool yields_branch(const Size& size);
  void add_branch(const Size& size, const Outcome& outcome);
  void find_first_branch();
  void examine_gap(const Size& size);
  bool finds_branch_in(const Region& region, const Size& size, size_t attempts);
  void stop_at(const Size& size);

  bool is_at_limit() const;
  std::vector<Region> known_regions() const;
  const Branch& nearest_to(const Size& size);
  const guards::Guard* first_broken(const Branch& branch, const Size& size);
  bool contains(const Region& region, const Size& size);
  Region only(const Size& size, AxisSet axes = ~AxisSet{0}) const;
  Size another_in(const Branch& branch);

  Space& space_;
  Runner runner_;
  Progress progress_;
  Search search_;
  std::map<Size, Outcome> outcomes_;
  std::vector<Branch> branches_;
  std::vector<Gap> gaps_;
  std::vector<std::string> names_;  // of the space's symbols
  bool is_full_ = false;
  std::optional<Hole> limit_;
};

}  // namespace polytrace::explore
