#include "guards/polynomial.h"

#include <algorithm>
#include <stdexcept>

#include "guards/arithmetic.h"
#include "guards/normal_form.h"

namespace polytrace::guards {
namespace {

constexpr int kMaxQuotientTerms = 64;

// Graded lexicographic order, which multiplication keeps: long division depends on that.
bool leads(const Term& a, const Term& b) {
  if (a.atoms.size() != b.atoms.size()) return a.atoms.size() > b.atoms.size();
  return std::ranges::lexicographical_compare(a.atoms, b.atoms, precedes);
}

Term open_term(const Expr& expr) {
  if (expr.op() != Op::Mul) return {1, {expr}};
  const auto factors = expr.operands();
  const auto coefficient = factors[0].as_int();
  return {coefficient.value_or(1), {factors.begin() + (coefficient ? 1 : 0), factors.end()}};
}

Expr close_term(const Term& term) {
  if (term.coefficient == 1 && term.atoms.size() == 1) return term.atoms[0];
  std::vector<Expr> factors;
  factors.reserve(term.atoms.size() + 1);
  if (term.coefficient != 1) factors.emplace_back(term.coefficient);
  factors.insert(factors.end(), term.atoms.begin(), term.atoms.end());
  return assemble(Op::Mul, Type::Int, std::move(factors));
}

void add_term(std::vector<Term>& terms, Term term) {
  if (term.coefficient == 0) return;
  const auto place = std::ranges::lower_bound(terms, term, leads);
  if (place == terms.end() || place->atoms != term.atoms) {
    terms.insert(place, std::move(term));
    if (terms.size() > kMaxNodes) throw std::length_error("a size expression has too many terms");
    return;
  }
  place->coefficient = checked_add(place->coefficient, term.coefficient);
  if (place->coefficient == 0) terms.erase(place);
}

size_t count_atoms(const Polynomial& polynomial) {
  size_t count = 0;
  for (const Term& term : polynomial.terms) count += term.atoms.size();
  return count;
}

}  // namespace

Polynomial::Polynomial(const Expr& expr) {
  for (const Expr& part : expr.op() == Op::Add ? expr.operands() : std::span(&expr, 1)) {
    if (const auto value = part.as_int()) {
      constant = *value;
    } else {
      terms.push_back(open_term(part));
    }
  }
}

Polynomial::Polynomial(Term term) {
  if (term.atoms.empty()) {
    constant = term.coefficient;
  } else {
    add_term(terms, std::move(term));
  }
}

Expr Polynomial::to_expr() const {
  if (terms.empty()) return constant;
  if (terms.size() == 1 && constant == 0) return close_term(terms[0]);
  std::vector<Expr> parts;
  parts.reserve(terms.size() + 1);
  for (const Term& term : terms) parts.push_back(close_term(term));
  if (constant != 0) parts.emplace_back(constant);
  return assemble(Op::Add, Type::Int, std::move(parts));
}

int64_t Polynomial::content() const {
  int64_t divisor = 0;
  for (const Term& term : terms) divisor = checked_gcd(divisor, term.coefficient);
  return divisor;
}

void Polynomial::add(const Polynomial& other, int64_t factor) {
  if (factor == 0) return;
  constant = checked_add(constant, checked_mul(other.constant, factor));
  for (const Term& term : other.terms) {
    add_term(terms, {checked_mul(term.coefficient, factor), term.atoms});
  }
}

void Polynomial::scale(int64_t factor) {
  if (factor == 0) terms.clear();
  constant = checked_mul(constant, factor);
  for (Term& term : terms) term.coefficient = checked_mul(term.coefficient, factor);
}

void Polynomial::shrink(int64_t factor) {
  constant = floor_quotient(constant, factor);
  for (Term& term : terms) term.coefficient = floor_quotient(term.coefficient, factor);
}

Polynomial operator*(const Polynomial& a, const Polynomial& b) {
  if (count_atoms(a) * b.terms.size() + count_atoms(b) * a.terms.size() > 2 * kMaxNodes) {
    throw std::length_error("a product of size expressions is too large");
  }
  Polynomial product;
  product.add(a, b.constant);
  for (const Term& right : b.terms) {
    if (a.constant != 0) {
      add_term(product.terms, {checked_mul(a.constant, right.coefficient), right.atoms});
    }
    for (const Term& left : a.terms) {
      Term term{checked_mul(left.coefficient, right.coefficient),
                std::vector<Expr>(left.atoms.size() + right.atoms.size())};
      std::ranges::merge(left.atoms, right.atoms, term.atoms.begin(), precedes);
      add_term(product.terms, std::move(term));
    }
  }
  return product;
}

std::optional<Polynomial> divide_exactly(Polynomial numerator, const Polynomial& divisor) {
  const Term& lead = divisor.terms[0];
  Polynomial quotient;
  for (int step = 0; step < kMaxQuotientTerms && !numerator.terms.empty(); ++step) {
    const Term& top = numerator.terms[0];
    if (floor_remainder(top.coefficient, lead.coefficient) != 0 ||
        !std::ranges::includes(top.atoms, lead.atoms, precedes)) {
      return std::nullopt;
    }
    Term ratio{floor_quotient(top.coefficient, lead.coefficient), {}};
    std::ranges::set_difference(top.atoms, lead.atoms, std::back_inserter(ratio.atoms), precedes);
    const Polynomial part(std::move(ratio));
    quotient.add(part);
    numerator.add(part * divisor, -1);
  }
  return numerator.is_zero() ? std::optional(quotient) : std::nullopt;
}

}  // namespace polytrace::guards
