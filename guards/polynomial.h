// Integer expressions opened up into sums of products, for the simplifier to work on.
#pragma once

#include "guards/expr.h"

namespace polytrace::guards {

struct Term {
  int64_t coefficient;
  std::vector<Expr> atoms;  // In order, and never empty inside a polynomial.
};

struct Polynomial {
  Polynomial() = default;
  explicit Polynomial(const Expr& expr);
  explicit Polynomial(Term term);

  Expr to_expr() const;
  bool is_zero() const { return terms.empty() && constant == 0; }
  // The greatest common divisor of the coefficients, leaving out the constant. Zero without terms.
  int64_t content() const;

  void add(const Polynomial& other, int64_t factor = 1);
  void scale(int64_t factor);
  // `factor` must divide the coefficients. The constant is rounded down.
  void shrink(int64_t factor);

  std::vector<Term> terms;  // Highest degree first, then by their atoms. No coefficient is zero.
  int64_t constant = 0;
};

Polynomial operator*(const Polynomial& a, const Polynomial& b);

// The quotient when `divisor`, which must have terms, is found to leave no remainder.
std::optional<Polynomial> divide_exactly(Polynomial numerator, const Polynomial& divisor);

}  // namespace polytrace::guards
