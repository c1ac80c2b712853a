// What the parts of the simplifier share.
//
// An int is a sum of terms, the constant last. A term is a product of atoms, the coefficient first.
// An atom is any other int. A comparison of ints has a constant on one side and on the other a sum
// without a constant, whose coefficients have no common factor and start with a positive one; it is
// never Lt. Floats keep the order in which they were written, two operands at a time.
#pragma once

#include <compare>
#include <functional>

#include "guards/expr.h"

namespace polytrace::guards {

// A node exactly as given. The caller vouches for the normal form.
Expr assemble(Op op, Type type, std::vector<Expr> operands);

// A total order that is the same in every process. Earlier symbols come first.
std::strong_ordering order(const Expr& a, const Expr& b);
inline bool precedes(const Expr& a, const Expr& b) { return std::is_lt(order(a, b)); }

Expr simplify_floor_div(const Expr& numerator, const Expr& divisor);
Expr simplify_mod(const Expr& numerator, const Expr& divisor);
Expr simplify_comparison(Op op, const Expr& a, const Expr& b);

// Applies `rewrite` to every node but the constants, operands first, simplifying on the way up.
Expr transform(const Expr& expr, const std::function<Expr(const Expr&)>& rewrite);
// The first node for which `test` holds, operands first, or null.
const Expr* find_node(const Expr& expr, const std::function<bool(const Expr&)>& test);

inline bool is_comparison(Op op) { return op >= Op::Eq && op <= Op::Le; }
inline bool is_constant(const Expr& expr, bool value) {
  return expr.as_constant() == Number(value);
}
// The divisor of `a // 4` or `a % 4`, whichever `op` names. Zero for any other expression.
inline int64_t constant_divisor(const Expr& expr, Op op) {
  return expr.op() == op ? expr.operands()[1].as_int().value_or(0) : 0;
}

}  // namespace polytrace::guards
