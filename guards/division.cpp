// The normal forms of `//` and `%` on ints.
#include <algorithm>

#include "guards/arithmetic.h"
#include "guards/interval.h"
#include "guards/normal_form.h"
#include "guards/polynomial.h"

namespace polytrace::guards {
namespace {

// Leaves each coefficient in [0, divisor), and returns what was taken out, over `divisor`.
Polynomial take_multiples(Polynomial& numerator, int64_t divisor) {
  Polynomial quotient;
  quotient.constant = floor_quotient(numerator.constant, divisor);
  numerator.constant = floor_remainder(numerator.constant, divisor);
  for (Term& term : numerator.terms) {
    if (const int64_t whole = floor_quotient(term.coefficient, divisor); whole != 0) {
      quotient.terms.push_back({whole, term.atoms});
    }
    term.coefficient = floor_remainder(term.coefficient, divisor);
  }
  std::erase_if(numerator.terms, [](const Term& term) { return term.coefficient == 0; });
  return quotient;
}

// `numerator // divisor` when the numerator's range allows one value only.
std::optional<int64_t> only_quotient(const Expr& numerator, int64_t divisor) {
  const Interval range = range_of(numerator);
  if (!range.is_finite()) return std::nullopt;
  const int64_t lowest = floor_quotient(static_cast<int64_t>(range.low), divisor);
  const int64_t highest = floor_quotient(static_cast<int64_t>(range.high), divisor);
  return lowest == highest ? std::optional(lowest) : std::nullopt;
}

// (a // c + rest) // d is (a + c * rest) // (c * d).
bool merge_inner_division(Polynomial& numerator, int64_t& divisor) {
  for (auto term = numerator.terms.begin(); term != numerator.terms.end(); ++term) {
    const Expr inner = term->atoms[0];
    const int64_t inner_divisor = constant_divisor(inner, Op::FloorDiv);
    if (term->coefficient != 1 || term->atoms.size() != 1 || inner_divisor == 0) continue;
    numerator.terms.erase(term);
    numerator.scale(inner_divisor);
    numerator.add(Polynomial(inner.operands()[0]));
    divisor = checked_mul(divisor, inner_divisor);
    return true;
  }
  return false;
}

// (k * (a % c) + rest) % d is (k * a + rest) % d when d divides k * c.
bool drop_inner_mod(Polynomial& numerator, int64_t divisor) {
  for (auto term = numerator.terms.begin(); term != numerator.terms.end(); ++term) {
    const Expr inner = term->atoms[0];
    const int64_t coefficient = term->coefficient;
    const int64_t inner_divisor = constant_divisor(inner, Op::Mod);
    if (term->atoms.size() != 1 || inner_divisor == 0) continue;
    if (inner_divisor % (divisor / checked_gcd(divisor, coefficient)) != 0) continue;
    numerator.terms.erase(term);
    numerator.add(Polynomial(inner.operands()[0]), coefficient);
    return true;
  }
  return false;
}

Expr floor_div_by(Polynomial numerator, int64_t divisor) {
  if (divisor < 0) {
    numerator.scale(-1);
    divisor = checked_mul(divisor, -1);
  }
  Polynomial quotient;
  do {
    quotient.add(take_multiples(numerator, divisor));
    if (numerator.terms.empty()) return quotient.to_expr();
    const int64_t common = checked_gcd(numerator.content(), divisor);
    numerator.shrink(common);
    divisor /= common;
  } while (merge_inner_division(numerator, divisor));
  const Expr rest = numerator.to_expr();
  const auto only = only_quotient(rest, divisor);
  quotient.add(Polynomial(only ? *only : assemble(Op::FloorDiv, Type::Int, {rest, divisor})));
  return quotient.to_expr();
}

Expr mod_by(Polynomial numerator, int64_t divisor) {
  if (divisor < 0) {
    numerator.scale(-1);
    return -mod_by(std::move(numerator), checked_mul(divisor, -1));
  }
  do {
    take_multiples(numerator, divisor);
  } while (drop_inner_mod(numerator, divisor));
  if (numerator.terms.empty()) return numerator.constant;
  if (const int64_t common = checked_gcd(numerator.content(), divisor); common > 1) {
    const int64_t offset = numerator.constant % common;
    numerator.shrink(common);
    return mod_by(std::move(numerator), divisor / common) * common + offset;
  }
  const Expr rest = numerator.to_expr();
  if (const auto only = only_quotient(rest, divisor)) return rest - checked_mul(*only, divisor);
  return assemble(Op::Mod, Type::Int, {rest, divisor});
}

// The largest single term that divides both.
Term common_factor(const Polynomial& numerator, const Polynomial& divisor) {
  Term factor{0, divisor.terms[0].atoms};
  for (const Polynomial* side : {&numerator, &divisor}) {
    factor.coefficient =
        checked_gcd(factor.coefficient, checked_gcd(side->content(), side->constant));
    if (side->constant != 0) factor.atoms.clear();
    for (const Term& term : side->terms) {
      std::vector<Expr> shared;
      std::ranges::set_intersection(factor.atoms, term.atoms, std::back_inserter(shared), precedes);
      factor.atoms = std::move(shared);
    }
  }
  return factor;
}

Expr without_factor(const Polynomial& polynomial, const Term& factor) {
  Polynomial rest(Term{polynomial.constant / factor.coefficient, {}});
  for (const Term& term : polynomial.terms) {
    Term reduced{term.coefficient / factor.coefficient, {}};
    std::ranges::set_difference(term.atoms, factor.atoms, std::back_inserter(reduced.atoms),
                                precedes);
    rest.add(Polynomial(std::move(reduced)));
  }
  return rest.to_expr();
}

// A factor of both sides leaves the quotient as it is, and multiplies the remainder.
Expr simplify_division(Op op, const Expr& numerator, const Expr& divisor) {
  Polynomial top(numerator);
  if (const auto value = divisor.as_int()) {
    return op == Op::Mod ? mod_by(std::move(top), *value) : floor_div_by(std::move(top), *value);
  }
  const auto cancelled = [op](const Polynomial& factor, const Expr& a, const Expr& b) {
    return op == Op::Mod ? factor.to_expr() * mod(a, b) : floor_div(a, b);
  };
  const Polynomial bottom(divisor);
  const int64_t scale = checked_gcd(bottom.content(), bottom.constant);
  Polynomial primitive = bottom;
  primitive.shrink(scale);
  if (const auto quotient = divide_exactly(top, primitive)) {
    return cancelled(primitive, quotient->to_expr(), scale);
  }
  const Term factor = common_factor(top, bottom);
  if (factor.coefficient == 1 && factor.atoms.empty()) {
    return assemble(op, Type::Int, {numerator, divisor});
  }
  return cancelled(Polynomial(factor), without_factor(top, factor), without_factor(bottom, factor));
}

}  // namespace

Expr simplify_floor_div(const Expr& numerator, const Expr& divisor) {
  return divisor == 1 ? numerator : simplify_division(Op::FloorDiv, numerator, divisor);
}

Expr simplify_mod(const Expr& numerator, const Expr& divisor) {
  return simplify_division(Op::Mod, numerator, divisor);
}

}  // namespace polytrace::guards
