// The conditions on input sizes under which a model takes one path.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "guards/expr.h"
#include "guards/facts.h"

namespace polytrace::guards {

struct Guard {
  Expr condition;
  std::string source;  // "file.py:12"
};

// Collects guards during one run. Every symbol is a size, taken to be at least 1 unless the
// example's is 0, which is pinned from the start.
class GuardSet {
 public:
  // `locate` names the line that is running. It is called only for a guard that is kept.
  GuardSet(std::vector<int64_t> example_sizes, std::function<std::string()> locate);

  // The value in this run. Adds no guard, so it must only choose which guard to ask for.
  Number peek(const Expr& expr) const;
  // The one place where a condition becomes a bool. Guards the answer unless it is implied.
  bool decide(const Expr& condition);
  // Whether the guards so far are known to imply `condition`. Adds no guard.
  bool implies(const Expr& condition);
  // Guards that `expr` keeps the value it has in this run.
  Number pin(const Expr& expr);
  // Rewrites `expr` with the pinned and equated symbols replaced.
  Expr substitute(const Expr& expr) const;
  // What was decided, in order, without the guards that the others imply. Lists `size == 0` for
  // each size that is 0 in the example, and never `size >= 1`.
  std::vector<Guard> guards() const;

 private:
  struct Answer {
    bool value;
    bool implied;
    size_t guard_count;  // A failed proof is worth another try only after a new guard.
  };

  Answer& answer(const Expr& condition);

  std::vector<int64_t> example_sizes_;
  std::function<std::string()> locate_;
  std::vector<Guard> decided_;
  Facts facts_;
  std::unordered_map<Expr, Answer, ExprHash> answers_;
};

// The first of the listed guards that `sizes` break, or null. One that cannot be evaluated is
// broken.
const Guard* first_broken(std::span<const Guard> guards, std::span<const int64_t> sizes);
// Whether no guard is broken and each size is at least 1 or pinned to its value by a guard.
bool admits(std::span<const Guard> guards, std::span<const int64_t> sizes);

// `sample.size(2) % 4 == 0  (unet_2d_condition.py:1110)`
std::string to_string(const Guard& guard, std::span<const std::string> symbol_names);

}  // namespace polytrace::guards
