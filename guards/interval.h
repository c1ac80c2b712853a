// Interval arithmetic on expressions.
#pragma once

#include <limits>
#include <unordered_map>

#include "guards/expr.h"

namespace polytrace::guards {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Closed. A condition lies in [0, 1]. A float may be NaN unless its interval is finite.
struct Interval {
  double low = -kInfinity;
  double high = kInfinity;

  // Bounds on an int, loosened where a double could not hold them exactly.
  static Interval of_ints(double low, double high);

  bool is_finite() const { return low > -kInfinity && high < kInfinity; }
  bool is_point() const { return low == high; }
  Interval intersect(Interval other) const;
};

using KnownRanges = std::unordered_map<Expr, Interval, ExprHash>;

// Holds every value that `expr` evaluates to while symbols are at least 0 and `known` holds.
Interval range_of(const Expr& expr, const KnownRanges& known = {});

// `expr` with the ints, conditions, minima and maxima that `known` settles replaced.
Expr tighten(const Expr& expr, const KnownRanges& known);

// A comparison in normal form, read as `subject` lying inside `range`, or outside it for Ne.
struct Bound {
  Expr subject;
  Interval range;
};
// Empty unless `condition` compares ints with a constant that a double holds exactly.
std::optional<Bound> as_bound(const Expr& condition);

}  // namespace polytrace::guards
