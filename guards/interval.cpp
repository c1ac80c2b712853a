#include "guards/interval.h"

#include <algorithm>
#include <cmath>

#include "guards/arithmetic.h"
#include "guards/normal_form.h"

namespace polytrace::guards {
namespace {

// Sums of two ints up to here are exact in a double.
constexpr double kExact = 0x1p52;
constexpr Interval kAnyInt{-0x1p63, 0x1p63};
constexpr Interval kFalse{0, 0};
constexpr Interval kTrue{1, 1};
constexpr Interval kEither{0, 1};

template <typename Function>
Interval corners(Interval a, Interval b, Function function) {
  const auto [low, high] = std::minmax({function(a.low, b.low), function(a.low, b.high),
                                        function(a.high, b.low), function(a.high, b.high)});
  return {low, high};
}

// Rounding is monotonic, so bounds computed in doubles hold for floats without any margin.
Interval monotonic_range(Op op, Interval a, Interval b) {
  switch (op) {
    case Op::Add:
      return {a.low + b.low, a.high + b.high};
    case Op::Mul:
      return corners(a, b, [](double x, double y) { return x == 0 || y == 0 ? 0 : x * y; });
    case Op::Min:
      return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case Op::Max:
      return {std::max(a.low, b.low), std::max(a.high, b.high)};
    default:
      return {};
  }
}

Interval int_range(Op op, Interval a, Interval b) {
  if (op == Op::Pow) return a.low >= 0 ? Interval{std::min(a.low, 1.0), kInfinity} : Interval{};
  if (op != Op::FloorDiv && op != Op::Mod) return monotonic_range(op, a, b);
  if (b.low < 0) return {};
  b = {std::max(b.low, 1.0), std::max(b.high, 1.0)};
  if (op == Op::Mod) return {0, a.low >= 0 ? std::min(a.high, b.high - 1) : b.high - 1};
  return corners(a, b, [](double x, double y) {
    if (std::isinf(x)) return x;
    if (std::isinf(y)) return x < 0 ? -1.0 : 0.0;
    return static_cast<double>(floor_quotient(static_cast<int64_t>(x), static_cast<int64_t>(y)));
  });
}

Interval float_range(Op op, Interval a, Interval b, bool of_ints) {
  if (of_ints) {
    a = a.intersect(kAnyInt);
    b = b.intersect(kAnyInt);
  }
  if (!a.is_finite() || !b.is_finite()) return {};
  constexpr double kLargest = std::numeric_limits<double>::max();
  if (op == Op::Pow) return {a.low >= 0 ? 0 : -kLargest, kLargest};
  if (op != Op::TrueDiv) return monotonic_range(op, a, b);
  if (b.low > 0 || b.high < 0) return corners(a, b, std::divides());
  return of_ints ? kAnyInt : Interval{};
}

Interval comparison_range(Op op, Interval a, Interval b) {
  if (op == Op::Lt) return a.high < b.low ? kTrue : a.low >= b.high ? kFalse : kEither;
  if (op == Op::Le) return a.high <= b.low ? kTrue : a.low > b.high ? kFalse : kEither;
  if (a.high < b.low || b.high < a.low) return op == Op::Eq ? kFalse : kTrue;
  if (a.is_point() && b.is_point()) return op == Op::Eq ? kTrue : kFalse;
  return kEither;
}

Interval unary_range(Op op, Interval a) {
  if (op == Op::Not) return {1 - a.high, 1 - a.low};
  if (op == Op::ToFloat) return a.intersect(kAnyInt);
  if (op == Op::Floor) return Interval::of_ints(std::floor(a.low), std::floor(a.high));
  return Interval::of_ints(std::ceil(a.low), std::ceil(a.high));
}

Interval binary_range(const Expr& expr, Interval a, Interval b) {
  const Op op = expr.op();
  if (op == Op::And) return monotonic_range(Op::Min, a, b);
  if (op == Op::Or) return monotonic_range(Op::Max, a, b);
  if (expr.type() == Type::Int) {
    const Interval range = int_range(op, a, b);
    return Interval::of_ints(range.low, range.high);
  }
  const auto operands = expr.operands();
  if (expr.type() == Type::Float) {
    const Interval range = float_range(op, a, b, operands[0].type() == Type::Int);
    return range.is_finite() ? range : Interval{};
  }
  const bool may_be_nan = (operands[0].type() == Type::Float && !a.is_finite()) ||
                          (operands[1].type() == Type::Float && !b.is_finite());
  return may_be_nan ? kEither : comparison_range(op, a, b);
}

Interval derived_range(const Expr& expr, const KnownRanges& known) {
  if (const auto constant = expr.as_constant()) {
    const double value = to_double(*constant);
    if (expr.type() == Type::Int) return Interval::of_ints(value, value);
    return std::isfinite(value) ? Interval{value, value} : Interval{};
  }
  if (expr.op() == Op::Symbol) return {0, kInfinity};
  const auto operands = expr.operands();
  Interval range = range_of(operands[0], known);
  if (operands.size() == 1) return unary_range(expr.op(), range);
  for (const Expr& operand : operands.subspan(1)) {
    range = binary_range(expr, range, range_of(operand, known));
  }
  return range;
}

}  // namespace

Interval Interval::of_ints(double low, double high) {
  return {low < -kExact ? -kInfinity : std::min(low, kExact),
          high > kExact ? kInfinity : std::max(high, -kExact)};
}

Interval Interval::intersect(Interval other) const {
  return {std::max(low, other.low), std::min(high, other.high)};
}

Interval range_of(const Expr& expr, const KnownRanges& known) {
  const Interval range = derived_range(expr, known);
  if (known.empty() || expr.op() == Op::Constant) return range;
  const auto entry = known.find(expr);
  return entry == known.end() ? range : range.intersect(entry->second);
}

Expr tighten(const Expr& expr, const KnownRanges& known) {
  const auto settled = [&](const Expr& node) -> Expr {
    const Interval range = node.type() == Type::Float ? Interval{} : range_of(node, known);
    if (!range.is_point()) return node;
    if (node.type() == Type::Bool) return Expr::constant(range.low != 0);
    return static_cast<int64_t>(range.low);
  };
  // The whole first: rewriting its parts would hide what is known about it.
  return transform(settled(expr), [&](const Expr& node) {
    if (node.type() == Type::Int && (node.op() == Op::Min || node.op() == Op::Max)) {
      const auto sides = node.operands();
      for (const int smaller : {0, 1}) {
        if (range_of(le(sides[smaller], sides[1 - smaller]), known).low == 1) {
          return sides[node.op() == Op::Min ? smaller : 1 - smaller];
        }
      }
    }
    return settled(node);
  });
}

std::optional<Bound> as_bound(const Expr& condition) {
  if (!is_comparison(condition.op())) return std::nullopt;
  const auto sides = condition.operands();
  const bool from_below = sides[0].as_int().has_value();
  const Expr& subject = sides[from_below ? 1 : 0];
  const auto limit = sides[from_below ? 0 : 1].as_int();
  if (!limit || subject.type() != Type::Int) return std::nullopt;
  const auto value = static_cast<double>(*limit);
  if (std::abs(value) >= kExact) return std::nullopt;
  if (condition.op() != Op::Le) return Bound{subject, {value, value}};
  return Bound{subject, from_below ? Interval{value, kInfinity} : Interval{-kInfinity, value}};
}

}  // namespace polytrace::guards
