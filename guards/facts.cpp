#include "guards/facts.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "guards/cases.h"
#include "guards/normal_form.h"
#include "guards/polynomial.h"

namespace polytrace::guards {
namespace {

constexpr int kMaxBranchings = 3;

}  // namespace

Facts::Facts(std::span<const int64_t> example_sizes) {
  for (int index = 0; index < std::ssize(example_sizes); ++index) {
    if (example_sizes[index] == 0) {
      replacements_[index] = 0;
    } else {
      ranges_[Expr::symbol(index)] = {1, kInfinity};
    }
  }
}

Expr Facts::substitute(const Expr& expr) const {
  const auto is_replaced = [this](const Expr& node) {
    return node.op() == Op::Symbol && replacements_.contains(node.symbol_index());
  };
  if (replacements_.empty() || find_node(expr, is_replaced) == nullptr) return expr;
  try {
    return transform(expr, [&](const Expr& node) {
      return is_replaced(node) ? replacements_.at(node.symbol_index()) : node;
    });
  } catch (const std::logic_error&) {
    return expr;  // Past the simplifier's limits. The value is the same without replacing.
  }
}

Expr Facts::restate(const Expr& condition) const {
  Expr stated = substitute(condition);
  const auto bound = as_bound(stated);
  const bool excludes = stated.op() == Op::Ne;
  if (!bound || !(excludes || (stated.op() == Op::Eq && bound->subject.op() == Op::FloorDiv))) {
    return stated;
  }
  const Interval range = range_of(bound->subject, ranges_);
  const bool is_lowest = range.low == bound->range.low;
  if (!is_lowest && range.high != bound->range.low) return stated;
  const auto end = static_cast<int64_t>(bound->range.low);
  try {
    const Expr inside = is_lowest ? lt(end, bound->subject) : lt(bound->subject, end);
    return excludes ? inside : negation(inside);
  } catch (const std::logic_error&) {
    return stated;
  }
}

void Facts::learn(const Expr& condition) {
  try {
    absorb(restate(condition));
  } catch (const std::logic_error&) {
    return;  // Past the simplifier's limits. Knowing less only keeps more guards.
  }
}

bool Facts::proves(const Expr& condition) const {
  try {
    return proves(substitute(condition), kMaxBranchings);
  } catch (const std::logic_error&) {
    return false;
  }
}

bool Facts::proves(const Expr& condition, int branchings) const {
  const Expr goal = tighten(condition, ranges_);
  if (goal.op() == Op::Constant) return is_constant(goal, true);
  if (holds_in_every_case(goal, conditions_, ranges_)) return true;
  const auto bound = as_bound(goal);
  if (branchings == 0 || !bound || goal.op() != Op::Le) return false;

  // `min(a, b) <= c` follows from either side, and `max(a, b) <= c` from both.
  const Polynomial excess(goal.operands()[0] - goal.operands()[1]);
  for (const Term& term : excess.terms) {
    const Expr& atom = term.atoms[0];
    if (term.atoms.size() != 1 || (atom.op() != Op::Min && atom.op() != Op::Max)) continue;
    const auto holds_with = [&](const Expr& side) {
      return proves(le(excess.to_expr() + (side - atom) * term.coefficient, 0), branchings - 1);
    };
    return (atom.op() == Op::Min) == (term.coefficient > 0)
               ? std::ranges::any_of(atom.operands(), holds_with)
               : std::ranges::all_of(atom.operands(), holds_with);
  }
  return false;
}

void Facts::absorb(const Expr& condition) {
  const Op op = condition.op();
  if (op == Op::Constant) return;
  if (op == Op::And) {
    for (const Expr& part : condition.operands()) learn(part);
    return;
  }
  const auto bound = as_bound(condition);
  if (bound && op == Op::Eq && solve(bound->subject, static_cast<int64_t>(bound->range.low)))
    return;
  conditions_.push_back(condition);
  if (bound && op != Op::Ne) return narrow(bound->subject, bound->range);
  ranges_[condition] = {1, 1};
}

void Facts::narrow(const Expr& subject, Interval range) {
  const Interval narrowed = range.intersect(range_of(subject, ranges_));
  ranges_[subject] = narrowed;
  const Op op = subject.op();
  if (narrowed.is_point() && solve(subject, static_cast<int64_t>(narrowed.low))) return;
  if (constant_divisor(subject, Op::FloorDiv) != 0) {
    // Only an equality gets here. As two bounds, it simplifies to bounds on the numerator.
    learn(le(static_cast<int64_t>(range.low), subject));
    learn(le(subject, static_cast<int64_t>(range.high)));
  }
  for (const Expr& side : subject.operands()) {
    if (op == Op::Min && range.low > -kInfinity) learn(le(static_cast<int64_t>(range.low), side));
    if (op == Op::Max && range.high < kInfinity) learn(le(side, static_cast<int64_t>(range.high)));
  }
}

// Replaces the last symbol of `subject == value` if the equation gives it in terms of the others.
bool Facts::solve(const Expr& subject, int64_t value) {
  const int last = subject.last_symbol();
  if (last < 0 || replacements_.contains(last)) return false;
  const Expr symbol = Expr::symbol(last);
  const Polynomial sum(subject);
  for (const Term& term : sum.terms) {
    if (term.atoms.size() != 1 || term.atoms[0] != symbol) continue;
    if (term.coefficient != 1 && term.coefficient != -1) return false;
    const Expr solution = symbol - (subject - value) * term.coefficient;
    if (solution.last_symbol() == last) return false;
    replace(last, solution);
    return true;
  }
  return false;
}

void Facts::replace(int symbol, const Expr& value) {
  replacements_[symbol] = value;
  for (auto& [index, replacement] : replacements_) replacement = substitute(replacement);

  // What was known of the symbol is now known of its value.
  const Expr replaced = Expr::symbol(symbol);
  const auto stale = std::ranges::stable_partition(conditions_, [&](const Expr& condition) {
    return find_node(condition, [&](const Expr& node) { return node == replaced; }) == nullptr;
  });
  std::vector<Expr> again(stale.begin(), stale.end());
  conditions_.erase(stale.begin(), stale.end());
  if (!value.as_int()) again.push_back(le(1, value));
  for (const Expr& condition : again) learn(condition);
}

}  // namespace polytrace::guards
