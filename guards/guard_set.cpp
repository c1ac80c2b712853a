#include "guards/guard_set.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

#include "guards/normal_form.h"

namespace polytrace::guards {
namespace {

// Checking each guard against all the others is quadratic, so past this many only later ones count.
constexpr size_t kMaxEarlierGuards = 24;

bool holds(const Expr& condition, std::span<const int64_t> sizes) {
  try {
    return condition.evaluate(sizes) == Number(true);
  } catch (const std::domain_error&) {
    return false;
  }
}

}  // namespace

GuardSet::GuardSet(std::vector<int64_t> example_sizes, std::function<std::string()> locate)
    : example_sizes_(std::move(example_sizes)), locate_(std::move(locate)), facts_(example_sizes_) {
  if (std::ranges::any_of(example_sizes_, [](int64_t size) { return size < 0; })) {
    throw std::invalid_argument("an example size is negative");
  }
}

Number GuardSet::peek(const Expr& expr) const { return expr.evaluate(example_sizes_); }

Expr GuardSet::substitute(const Expr& expr) const { return facts_.substitute(expr); }

GuardSet::Answer& GuardSet::answer(const Expr& condition) {
  if (condition.type() != Type::Bool)
    throw std::invalid_argument("a number is used as a condition");
  auto entry = answers_.find(condition);
  if (entry == answers_.end()) {
    entry = answers_.emplace(condition, Answer{std::get<bool>(peek(condition)), false, 0}).first;
  } else if (entry->second.implied || entry->second.guard_count == decided_.size()) {
    return entry->second;
  }
  Answer& known = entry->second;
  known.implied = facts_.proves(known.value ? condition : negation(condition));
  known.guard_count = decided_.size();
  return known;
}

bool GuardSet::implies(const Expr& condition) {
  if (condition.op() == Op::Constant) return is_constant(condition, true);
  const Answer& known = answer(condition);
  return known.value && known.implied;
}

bool GuardSet::decide(const Expr& condition) {
  if (condition.op() == Op::Constant && condition.type() == Type::Bool) {
    return is_constant(condition, true);
  }
  Answer& known = answer(condition);
  if (!known.implied) {
    const Expr kept = facts_.restate(known.value ? condition : negation(condition));
    decided_.push_back({kept, locate_()});
    facts_.learn(kept);
    known.implied = true;
  }
  return known.value;
}

Number GuardSet::pin(const Expr& expr) {
  if (const auto constant = expr.as_constant()) return *constant;
  if (expr.type() == Type::Bool) return decide(expr);
  const Number value = peek(expr);
  const double* real = std::get_if<double>(&value);
  if (real != nullptr && (*real == 0 || std::isnan(*real))) {
    // `==` cannot tell 0.0 from -0.0, and never holds for NaN.
    for (const Expr& operand : expr.operands()) pin(operand);
  } else {
    decide(eq(expr, Expr::constant(value)));
  }
  return value;
}

std::vector<Guard> GuardSet::guards() const {
  // From the last to the first, so that a guard is dropped only on the strength of the later guards
  // that stay and of the earlier ones, which stay or are implied by those that do.
  std::vector<Guard> kept;
  Facts later(example_sizes_);
  for (size_t index = decided_.size(); index-- > 0;) {
    const Guard& guard = decided_[index];
    if (!kept.empty() && later.proves(guard.condition)) continue;
    if (!kept.empty() && index > 0 && index <= kMaxEarlierGuards) {
      Facts others = later;
      for (const Guard& earlier : std::span(decided_).first(index)) others.learn(earlier.condition);
      if (others.proves(guard.condition)) continue;
    }
    later.learn(guard.condition);
    kept.push_back(guard);
  }
  for (int index = static_cast<int>(example_sizes_.size()); index-- > 0;) {
    if (example_sizes_[index] == 0) kept.push_back({eq(Expr::symbol(index), 0), "an empty input"});
  }
  std::ranges::reverse(kept);
  return kept;
}

const Guard* first_broken(std::span<const Guard> guards, std::span<const int64_t> sizes) {
  const auto broken = std::ranges::find_if(
      guards, [&](const Guard& guard) { return !holds(guard.condition, sizes); });
  return broken == guards.end() ? nullptr : &*broken;
}

bool admits(std::span<const Guard> guards, std::span<const int64_t> sizes) {
  for (int index = 0; index < std::ssize(sizes); ++index) {
    if (sizes[index] >= 1) continue;
    const Expr pinned = eq(Expr::symbol(index), 0);
    if (sizes[index] < 0 || std::ranges::count(guards, pinned, &Guard::condition) == 0)
      return false;
  }
  return first_broken(guards, sizes) == nullptr;
}

std::string to_string(const Guard& guard, std::span<const std::string> symbol_names) {
  const std::string condition = to_string(guard.condition, symbol_names);
  return guard.source.empty() ? condition : condition + "  (" + guard.source + ")";
}

}  // namespace polytrace::guards
