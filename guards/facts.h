// What follows from a set of conditions on sizes.
#pragma once

#include <map>
#include <vector>

#include "guards/expr.h"
#include "guards/interval.h"

namespace polytrace::guards {

// Every symbol is at least 1 unless it is pinned to 0. Sound but incomplete: a condition that is
// too hard or too large to reason about is simply not proven.
class Facts {
 public:
  // Pins the symbols whose example is 0.
  explicit Facts(std::span<const int64_t> example_sizes);

  // The conditions learned must be satisfiable together.
  void learn(const Expr& condition);
  bool proves(const Expr& condition) const;
  // `expr` with the pinned and equated symbols replaced.
  Expr substitute(const Expr& expr) const;
  // The same condition, given these facts, in its plainest form: `(h + 3) // 4 != 1` is `h > 4`.
  Expr restate(const Expr& condition) const;

 private:
  bool proves(const Expr& condition, int branchings) const;
  void absorb(const Expr& condition);
  void narrow(const Expr& subject, Interval range);
  bool solve(const Expr& subject, int64_t value);
  void replace(int symbol, const Expr& value);

  std::map<int, Expr> replacements_;  // Their values hold no replaced symbol.
  std::vector<Expr> conditions_;      // Everything learned that is not a replacement.
  KnownRanges ranges_;
};

}  // namespace polytrace::guards
