#include "guards/cases.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "guards/arithmetic.h"
#include "guards/normal_form.h"

namespace polytrace::guards {
namespace {

constexpr int64_t kMaxCases = 96;

// A symbol takes the values first, first + step, ..., first + steps * step.
struct Progression {
  int64_t first = 0;
  int64_t step = 1;
  double steps = kInfinity;
};

using Progressions = std::map<int, Progression>;

struct Claim {
  Expr goal;
  std::vector<Expr> premises;  // Each about a single symbol of the goal.
};

bool is_symbol(const Expr& expr) { return expr.op() == Op::Symbol; }

bool has_floats(const Expr& expr) {
  return find_node(expr, [](const Expr& node) { return node.type() == Type::Float; }) != nullptr;
}

bool has_one_symbol(const Expr& expr) {
  return find_node(expr, [&](const Expr& node) {
           return is_symbol(node) && node.symbol_index() != expr.last_symbol();
         }) == nullptr;
}

// The values of `symbol` within its range, using the largest known `symbol % step == remainder`.
Progression values_of(const Expr& symbol, std::span<const Expr> conditions,
                      const KnownRanges& ranges) {
  const Interval range = range_of(symbol, ranges);
  const auto lowest = static_cast<int64_t>(range.low);
  Progression values{lowest};
  for (const Expr& condition : conditions) {
    if (condition.op() != Op::Eq) continue;
    const Expr& subject = condition.operands()[0];
    const int64_t step = constant_divisor(subject, Op::Mod);
    const auto remainder = condition.operands()[1].as_int();
    if (step <= values.step || !remainder || subject.operands()[0] != symbol) continue;
    values = {checked_add(lowest, floor_remainder(*remainder - lowest, step)), step};
  }
  if (range.is_finite()) {
    const int64_t span = static_cast<int64_t>(range.high) - values.first;
    values.steps = static_cast<double>(floor_quotient(span, values.step));
  }
  return values;
}

// Most goals that do not follow are false at one of a few sizes, which is far cheaper to find out.
bool has_counterexample(const Claim& claim, const Progressions& symbols) {
  std::vector<int64_t> sizes(claim.goal.last_symbol() + 1);
  const auto holds = [&](const Expr& condition) {
    return std::get<bool>(condition.evaluate(sizes));
  };
  for (const double steps : {0.0, 1.0, 0x1p6, 0x1p12, 0x1p20}) {
    for (const auto& [index, values] : symbols) {
      const auto taken = static_cast<int64_t>(std::min(steps, values.steps));
      sizes[index] = checked_add(values.first, checked_mul(values.step, taken));
    }
    if (!holds(claim.goal) && std::ranges::all_of(claim.premises, holds)) return true;
  }
  return false;
}

// The first division by a constant that would lose a symbol if that symbol were split.
std::optional<std::pair<Expr, int64_t>> choose_split(const Expr& expr) {
  const auto divisor = [](const Expr& node) {
    return constant_divisor(node, node.op() == Op::Mod ? Op::Mod : Op::FloorDiv);
  };
  const Expr* division = find_node(expr, [&](const Expr& node) { return divisor(node) != 0; });
  const Expr* symbol = division != nullptr ? find_node(*division, is_symbol) : nullptr;
  if (symbol == nullptr) return std::nullopt;
  return std::pair(*symbol, divisor(*division));
}

// Rewrites each of `symbols` as `first + step * symbol`, so that it counts steps from 0.
bool holds(Claim claim, const Progressions& symbols, KnownRanges ranges, int64_t& cases_left) {
  for (const auto& [index, values] : symbols) ranges[Expr::symbol(index)] = {0, values.steps};
  const auto restate = [&](const Expr& condition) {
    const Expr counted = transform(condition, [&](const Expr& node) {
      const auto entry = is_symbol(node) ? symbols.find(node.symbol_index()) : symbols.end();
      return entry == symbols.end() ? node : node * entry->second.step + entry->second.first;
    });
    return tighten(counted, ranges);
  };
  claim.goal = restate(claim.goal);
  if (is_constant(claim.goal, true)) return true;
  auto split = choose_split(claim.goal);
  for (Expr& premise : claim.premises) {
    premise = restate(premise);
    if (is_constant(premise, false)) return true;
    if (!split) split = choose_split(premise);
  }
  if (!split || split->second > cases_left) return false;

  const auto& [symbol, count] = *split;
  cases_left -= count;
  const double highest = range_of(symbol, ranges).high;
  for (int64_t first = 0; first < count && static_cast<double>(first) <= highest; ++first) {
    const double steps =
        std::floor((highest - static_cast<double>(first)) / static_cast<double>(count));
    if (!holds(claim, {{symbol.symbol_index(), {first, count, steps}}}, ranges, cases_left)) {
      return false;
    }
  }
  return true;
}

}  // namespace

bool holds_in_every_case(const Expr& goal, std::span<const Expr> conditions,
                         const KnownRanges& ranges) {
  if (has_floats(goal)) return false;
  Progressions symbols;
  find_node(goal, [&](const Expr& node) {
    if (is_symbol(node)) symbols[node.symbol_index()] = values_of(node, conditions, ranges);
    return false;
  });
  Claim claim{goal, {}};
  std::ranges::copy_if(conditions, std::back_inserter(claim.premises), [&](const Expr& condition) {
    return symbols.contains(condition.last_symbol()) && has_one_symbol(condition) &&
           !has_floats(condition);
  });
  int64_t cases_left = kMaxCases;
  return !has_counterexample(claim, symbols) && holds(std::move(claim), symbols, {}, cases_left);
}

}  // namespace polytrace::guards
