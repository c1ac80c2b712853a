// Expr::make: checks the operands, folds constants and picks the normal form.
#include <algorithm>
#include <array>
#include <stdexcept>

#include "guards/arithmetic.h"
#include "guards/interval.h"
#include "guards/normal_form.h"
#include "guards/polynomial.h"

namespace polytrace::guards {
namespace {

constexpr int64_t kMaxExpandedPower = 4;

bool is_unary(Op op) {
  return op == Op::ToFloat || op == Op::Floor || op == Op::Ceil || op == Op::Not;
}

void check_arity(Op op, size_t count) {
  if (op <= Op::Symbol || op > Op::Not) throw std::invalid_argument("not a compound operation");
  const bool chains = op == Op::Add || op == Op::Mul || op == Op::Min || op == Op::Max ||
                      op == Op::And || op == Op::Or;
  if (chains ? count < 2 : count != (is_unary(op) ? 1U : 2U)) {
    throw std::invalid_argument("wrong number of operands in a size expression");
  }
  if (count > kMaxNodes) throw std::length_error("a size expression has too many operands");
}

void check_type(const Expr& operand, bool wants_bool) {
  if ((operand.type() == Type::Bool) == wants_bool) return;
  throw std::invalid_argument(wants_bool ? "a number is used as a condition"
                                         : "a condition is used as a number");
}

Expr to_float(const Expr& number) {
  if (number.type() == Type::Float) return number;
  if (const auto value = number.as_int()) return Expr::constant(static_cast<double>(*value));
  return assemble(Op::ToFloat, Type::Float, {number});
}

Expr junction(Op op, std::span<const Expr> operands) {
  const bool deciding = op == Op::Or;
  for (const Expr& operand : operands) check_type(operand, true);
  std::vector<Expr> parts;
  for (const Expr& operand : operands) {
    if (is_constant(operand, deciding)) return operand;
    if (operand.op() == op) {
      parts.insert(parts.end(), operand.operands().begin(), operand.operands().end());
    } else if (operand.op() != Op::Constant) {
      parts.push_back(operand);
    }
    if (parts.size() > kMaxNodes) throw std::length_error("a condition has too many parts");
  }
  std::ranges::sort(parts, precedes);
  parts.erase(std::unique(parts.begin(), parts.end()), parts.end());
  if (parts.empty()) return Expr::constant(!deciding);
  return parts.size() == 1 ? parts[0] : assemble(op, Type::Bool, std::move(parts));
}

Expr compare_conditions(Op op, const Expr& a, const Expr& b) {
  const Expr wanted = op == Op::Eq ? b : negation(b);
  return Expr::make(Op::Or, {Expr::make(Op::And, {a, wanted}),
                             Expr::make(Op::And, {negation(a), negation(wanted)})});
}

Expr int_extremum(Op op, const Expr& a, const Expr& b) {
  const Interval difference = range_of(a - b);
  if (difference.high <= 0) return op == Op::Min ? a : b;
  if (difference.low >= 0) return op == Op::Min ? b : a;
  const auto absorbs = [op](const Expr& outer, const Expr& inner) {
    return outer.op() == op && std::ranges::count(outer.operands(), inner) > 0;
  };
  if (absorbs(a, b)) return a;
  if (absorbs(b, a)) return b;
  return assemble(op, Type::Int, {a, b});
}

Expr int_power(const Expr& base, const Expr& exponent) {
  const int64_t count = exponent.as_int().value_or(-1);
  if (count < 0 || count > kMaxExpandedPower) return assemble(Op::Pow, Type::Int, {base, exponent});
  Expr power = 1;
  for (int64_t i = 0; i < count; ++i) power = power * base;
  return power;
}

Expr int_sum(std::span<const Expr> operands) {
  Polynomial sum(operands[0]);
  for (const Expr& operand : operands.subspan(1)) sum.add(Polynomial(operand));
  return sum.to_expr();
}

Expr int_product(const Expr& a, const Expr& b) {
  if (a == 1 || b == 1) return a == 1 ? b : a;
  return (Polynomial(a) * Polynomial(b)).to_expr();
}

Expr int_arithmetic(Op op, const Expr& a, const Expr& b) {
  switch (op) {
    case Op::Add:
      return a == 0 ? b : b == 0 ? a : int_sum(std::array{a, b});
    case Op::Mul:
      return int_product(a, b);
    case Op::FloorDiv:
      return simplify_floor_div(a, b);
    case Op::Mod:
      return simplify_mod(a, b);
    case Op::Pow:
      return int_power(a, b);
    case Op::TrueDiv:
      return assemble(op, Type::Float, {a, b});
    default:
      return precedes(a, b) ? int_extremum(op, b, a) : int_extremum(op, a, b);
  }
}

Expr simplify_binary(Op op, const Expr& a, const Expr& b) {
  const bool of_conditions = (op == Op::Eq || op == Op::Ne) && a.type() == Type::Bool;
  check_type(a, of_conditions);
  check_type(b, of_conditions);
  if (op == Op::Pow && b.type() == Type::Int && range_of(b).high < 0) {
    return simplify_binary(op, a, to_float(b));
  }
  const auto left = a.as_constant();
  const auto right = b.as_constant();
  if (left && right) return Expr::constant(compute(op, *left, *right));
  if (of_conditions) return compare_conditions(op, a, b);
  if (is_comparison(op)) return simplify_comparison(op, a, b);
  if ((op == Op::FloorDiv || op == Op::Mod || op == Op::TrueDiv) && right &&
      to_double(*right) == 0) {
    throw std::domain_error("division by zero in a size expression");
  }
  if (a.type() == Type::Int && b.type() == Type::Int) return int_arithmetic(op, a, b);
  return assemble(op, Type::Float, {to_float(a), to_float(b)});
}

// Layer after layer asks for the same few expressions, so recent ones are remembered.
Expr binary(Op op, const Expr& a, const Expr& b) {
  if (a.as_int() && b.as_int()) return simplify_binary(op, a, b);
  struct Known {
    Op op = Op::Constant;
    Expr a, b, result;
  };
  thread_local std::array<Known, 251> recent;
  Known& known = recent[(a.hash() + 3 * b.hash() + static_cast<uint64_t>(op)) % recent.size()];
  if (known.op != op || known.a != a || known.b != b) known = {op, a, b, simplify_binary(op, a, b)};
  return known.result;
}

Expr unary(Op op, const Expr& operand) {
  if (op == Op::Not) return negation(operand);
  check_type(operand, false);
  if (op == Op::ToFloat) return to_float(operand);
  if (const auto value = operand.as_constant()) return Expr::constant(compute(op, *value));
  return operand.type() == Type::Int ? operand : assemble(op, Type::Int, {operand});
}

bool may_be_nan(const Expr& number) {
  return number.type() == Type::Float && !range_of(number).is_finite();
}

}  // namespace

Expr Expr::make(Op op, std::vector<Expr> operands) {
  check_arity(op, operands.size());
  if (is_unary(op)) return unary(op, operands[0]);
  if (op == Op::And || op == Op::Or) return junction(op, operands);
  const auto is_int = [](const Expr& operand) { return operand.type() == Type::Int; };
  if (op == Op::Add && std::ranges::all_of(operands, is_int)) return int_sum(operands);
  Expr result = std::move(operands[0]);
  for (const Expr& operand : std::span(operands).subspan(1)) result = binary(op, result, operand);
  return result;
}

Expr negation(const Expr& condition) {
  check_type(condition, true);
  const Op op = condition.op();
  const auto operands = condition.operands();
  if (op == Op::Constant) return Expr::constant(is_constant(condition, false));
  if (op == Op::Not) return operands[0];
  if (op == Op::Eq || op == Op::Ne) {
    return assemble(op == Op::Eq ? Op::Ne : Op::Eq, Type::Bool, {operands[0], operands[1]});
  }
  if (op == Op::Lt || op == Op::Le) {
    // NaN is neither below nor above anything.
    if (std::ranges::any_of(operands, may_be_nan))
      return assemble(Op::Not, Type::Bool, {condition});
    return binary(op == Op::Lt ? Op::Le : Op::Lt, operands[1], operands[0]);
  }
  std::vector<Expr> negated(operands.size());
  std::ranges::transform(operands, negated.begin(), negation);
  return junction(op == Op::And ? Op::Or : Op::And, negated);
}

Expr operator+(const Expr& a, const Expr& b) { return binary(Op::Add, a, b); }
Expr operator-(const Expr& a) { return binary(Op::Mul, -1, a); }
Expr operator*(const Expr& a, const Expr& b) { return binary(Op::Mul, a, b); }
Expr floor_div(const Expr& a, const Expr& b) { return binary(Op::FloorDiv, a, b); }
Expr ceil_div(const Expr& a, const Expr& b) {
  return range_of(b).low >= 0 ? floor_div(a + b - 1, b) : -floor_div(-a, b);
}
Expr mod(const Expr& a, const Expr& b) { return binary(Op::Mod, a, b); }
Expr min(const Expr& a, const Expr& b) { return binary(Op::Min, a, b); }
Expr max(const Expr& a, const Expr& b) { return binary(Op::Max, a, b); }
Expr eq(const Expr& a, const Expr& b) { return binary(Op::Eq, a, b); }
Expr ne(const Expr& a, const Expr& b) { return binary(Op::Ne, a, b); }
Expr lt(const Expr& a, const Expr& b) { return binary(Op::Lt, a, b); }
Expr le(const Expr& a, const Expr& b) { return binary(Op::Le, a, b); }

Expr operator-(const Expr& a, const Expr& b) {
  // Converting first keeps the sign of zero in -0.0 - 0.
  return a + -(a.type() == Type::Float ? unary(Op::ToFloat, b) : b);
}

}  // namespace polytrace::guards
