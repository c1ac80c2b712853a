// The normal form of comparisons.
#include "guards/arithmetic.h"
#include "guards/interval.h"
#include "guards/normal_form.h"
#include "guards/polynomial.h"

namespace polytrace::guards {
namespace {

Expr settle(Op op, const Expr& a, const Expr& b) {
  Expr comparison = assemble(op, Type::Bool, {a, b});
  const Interval range = range_of(comparison);
  return range.is_point() ? Expr::constant(range.low != 0) : comparison;
}

// Multiplies `difference <= 0` through by a divisor, if that leaves a single term:
// `h - h // 2 <= 48` is `h <= 96`.
std::optional<Polynomial> without_division(const Polynomial& difference) {
  for (const Term& term : difference.terms) {
    const int64_t divisor = constant_divisor(term.atoms[0], Op::FloorDiv);
    if (term.atoms.size() != 1 || divisor == 0) continue;
    if (term.coefficient != 1 && term.coefficient != -1) continue;
    Polynomial multiplied = difference;
    multiplied.add(Polynomial(term), -1);
    multiplied.scale(divisor);
    multiplied.add(Polynomial(term.atoms[0].operands()[0]), term.coefficient);
    if (term.coefficient == 1) multiplied.constant = checked_add(multiplied.constant, 1 - divisor);
    if (multiplied.terms.size() == 1 || difference.terms.size() == 1) return multiplied;
  }
  return std::nullopt;
}

// `difference <= 0`
Expr at_most_zero(Polynomial difference) {
  if (difference.terms.empty()) return Expr::constant(difference.constant <= 0);
  const int64_t content = difference.content();
  const int64_t limit = floor_quotient(checked_mul(difference.constant, -1), content);
  difference.shrink(content);
  difference.constant = -limit;
  if (auto multiplied = without_division(difference)) return at_most_zero(std::move(*multiplied));

  difference.constant = 0;
  if (difference.terms[0].coefficient > 0) return settle(Op::Le, difference.to_expr(), limit);
  difference.scale(-1);
  return settle(Op::Le, -limit, difference.to_expr());
}

// Turns `h - 4 * (h // 4)` into `h % 4`, which is how a person asks about divisibility.
std::optional<Polynomial> as_remainder(const Polynomial& difference) {
  if (difference.terms.size() < 2) return std::nullopt;
  for (const Term& term : difference.terms) {
    const int64_t divisor = constant_divisor(term.atoms[0], Op::FloorDiv);
    if (term.atoms.size() != 1 || divisor == 0 || term.coefficient % divisor != 0) continue;
    const Expr& numerator = term.atoms[0].operands()[0];
    Polynomial rewritten = difference;
    rewritten.add(Polynomial(term), -1);
    rewritten.add(Polynomial(numerator), term.coefficient / divisor);
    if (!rewritten.terms.empty()) continue;
    rewritten.add(Polynomial(mod(numerator, divisor)), -(term.coefficient / divisor));
    if (rewritten.terms.size() < 2) return rewritten;
  }
  return std::nullopt;
}

// `difference == 0` or `difference != 0`
Expr against_zero(Op op, Polynomial difference) {
  if (difference.terms.empty()) return Expr::constant((difference.constant == 0) == (op == Op::Eq));
  const int64_t content = difference.content();
  if (difference.constant % content != 0) return Expr::constant(op == Op::Ne);
  difference.shrink(difference.terms[0].coefficient < 0 ? -content : content);
  if (auto remainder = as_remainder(difference)) return against_zero(op, std::move(*remainder));

  const int64_t value = checked_mul(difference.constant, -1);
  difference.constant = 0;
  const Expr subject = difference.to_expr();
  const int64_t divisor = constant_divisor(subject, Op::Mod);
  if (divisor != 0 && value >= 0 && value < divisor) {
    const Expr& numerator = subject.operands()[0];
    if (const int64_t offset = Polynomial(numerator).constant; offset != 0) {
      return Expr::make(
          op, {mod(numerator - offset, divisor), floor_remainder(value - offset, divisor)});
    }
    if (divisor == 2 && value == 1) return settle(op == Op::Eq ? Op::Ne : Op::Eq, subject, 0);
  }
  return settle(op, subject, value);
}

}  // namespace

Expr simplify_comparison(Op op, const Expr& a, const Expr& b) {
  if (a.type() == Type::Float || b.type() == Type::Float) {
    const bool swapped = (op == Op::Eq || op == Op::Ne) && precedes(a, b);
    return swapped ? settle(op, b, a) : settle(op, a, b);
  }
  if (a == b) return Expr::constant(op == Op::Eq || op == Op::Le);
  Polynomial difference(a);
  difference.add(Polynomial(b), -1);
  if (op == Op::Eq || op == Op::Ne) return against_zero(op, std::move(difference));
  if (op == Op::Lt) difference.constant = checked_add(difference.constant, 1);
  return at_most_zero(std::move(difference));
}

}  // namespace polytrace::guards
