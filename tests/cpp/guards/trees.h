// Random unsimplified expressions, and their values computed without the code under test.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <stdexcept>

#include "guards/expr.h"

namespace polytrace::guards {

// NOLINTBEGIN(bugprone-throwing-static-initialization): a throw here just fails the test program.
inline const std::vector<std::string> kNames = {"b", "h", "w"};
inline const Expr b = Expr::symbol(0);
inline const Expr h = Expr::symbol(1);
inline const Expr w = Expr::symbol(2);
// NOLINTEND(bugprone-throwing-static-initialization)

inline void PrintTo(const Expr& expr, std::ostream* out) { *out << to_string(expr, kNames); }
inline Expr real(double value) { return Expr::constant(value); }
inline Expr true_div(const Expr& x, const Expr& y) { return Expr::make(Op::TrueDiv, {x, y}); }

struct Tree {
  Op op;
  std::vector<Tree> children;
  Number leaf = int64_t{0};  // A constant's value, or a symbol's index.

  Expr simplified() const {
    if (op == Op::Constant) return Expr::constant(leaf);
    if (op == Op::Symbol) return Expr::symbol(static_cast<int>(std::get<int64_t>(leaf)));
    std::vector<Expr> operands(children.size());
    for (size_t i = 0; i < children.size(); ++i) operands[i] = children[i].simplified();
    return Expr::make(op, operands);
  }

  // Throws std::range_error on a division by zero, and where a double could not hold an int.
  Number value(std::span<const int64_t> sizes) const {
    if (op == Op::Constant) return leaf;
    if (op == Op::Symbol) return sizes[std::get<int64_t>(leaf)];
    const Number left = children.front().value(sizes);
    const Number right = children.size() == 1 ? left : children.back().value(sizes);
    const auto widen = [](auto number) { return static_cast<double>(number); };
    const double x = std::visit(widen, left);
    const double y = std::visit(widen, right);
    if (op >= Op::Eq) return truth(x, y);
    const double result = arithmetic(x, y);
    if (!(std::abs(result) < 1e12)) throw std::range_error("undefined or too large");
    const bool of_floats =
        std::holds_alternative<double>(left) || std::holds_alternative<double>(right);
    const bool is_float = op == Op::TrueDiv || op == Op::ToFloat || (of_floats && op < Op::Floor);
    return is_float ? Number(result) : Number(static_cast<int64_t>(result));
  }

 private:
  bool truth(double x, double y) const {
    switch (op) {
      case Op::Eq:
        return x == y;
      case Op::Ne:
        return x != y;
      case Op::Lt:
        return x < y;
      case Op::Le:
        return x <= y;
      case Op::And:
        return x + y == 2;
      case Op::Or:
        return x + y > 0;
      default:
        return x == 0;
    }
  }

  double arithmetic(double x, double y) const {
    switch (op) {
      case Op::Add:
        return x + y;
      case Op::Mul:
        return x * y;
      case Op::FloorDiv:
        return std::floor(x / y);
      case Op::Mod:
        return x - y * std::floor(x / y);
      case Op::Min:
        return y < x ? y : x;
      case Op::Max:
        return y > x ? y : x;
      case Op::TrueDiv:
        return x / y;
      case Op::Pow:
        return std::pow(x, y);
      case Op::Floor:
        return std::floor(x);
      case Op::Ceil:
        return std::ceil(x);
      default:
        return x;
    }
  }
};

class Trees {
 public:
  explicit Trees(unsigned seed) : random_(seed) {}

  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }

  std::vector<int64_t> sizes(int64_t low, int64_t high) {
    return {between(low, high), between(low, high), between(low, high)};
  }

  Tree integer(int depth) {
    if (depth <= 0)
      return between(0, 3) == 0 ? constant(-4, 9) : Tree{Op::Symbol, {}, between(0, 2)};
    const auto smaller = [&] { return integer(static_cast<int>(between(0, depth - 1))); };
    switch (between(0, 11)) {
      case 0:
        return {pick({Op::Floor, Op::Ceil}),
                {between(0, 2) == 0 ? floating(depth - 1) : smaller()}};
      case 1:
        return {Op::Pow, {smaller(), constant(0, depth == 1 ? 6 : 2)}};
      case 2:
        return {pick({Op::FloorDiv, Op::Mod, Op::Min, Op::Max}), {smaller(), smaller()}};
      case 3: {
        const Tree factor = smaller();
        return {pick({Op::FloorDiv, Op::Mod}),
                {{Op::Mul, {factor, smaller()}}, {Op::Mul, {smaller(), factor}}}};
      }
      case 4:
      case 5:
      case 6:
        return {pick({Op::FloorDiv, Op::Mod}),
                {integer(depth - 1), constant(between(0, 5) == 0 ? -4 : 2, 6)}};
      case 7:
      case 8:
        return {pick({Op::Add, Op::Mul}), {integer(depth - 1), constant(-4, 6)}};
      default:
        return {pick({Op::Add, Op::Add, Op::Mul}), {integer(depth - 1), smaller()}};
    }
  }

  Tree floating(int depth) {
    if (depth <= 0) return {Op::Constant, {}, static_cast<double>(between(-30, 30)) / 10};
    const Op op = pick({Op::Add, Op::Mul, Op::TrueDiv, Op::Min, Op::Max, Op::Pow});
    switch (between(0, 3)) {
      case 0:
        return {Op::ToFloat, {integer(depth - 1)}};
      case 1:
        return {Op::TrueDiv, {integer(depth - 1), integer(depth - 1)}};
      case 2:
        return {op, {integer(depth - 1), floating(depth - 1)}};
      default:
        return {op, {floating(depth - 1), number(depth - 1)}};
    }
  }

  Tree number(int depth) { return between(0, 7) == 0 ? floating(depth) : integer(depth); }

  Tree condition(int depth) {
    const int64_t kind = depth <= 1 ? 2 : between(0, 7);
    if (kind == 0) return {Op::Not, {condition(depth - 1)}};
    if (kind == 1)
      return {pick({Op::And, Op::Or, Op::Eq, Op::Ne}),
              {condition(depth - 1), condition(depth - 1)}};
    return {pick({Op::Eq, Op::Ne, Op::Lt, Op::Le}),
            {number(static_cast<int>(between(0, depth))),
             between(0, 1) == 0 ? constant(0, 4) : number(static_cast<int>(between(0, depth)))}};
  }

 private:
  Tree constant(int64_t low, int64_t high) { return {Op::Constant, {}, between(low, high)}; }
  Op pick(std::initializer_list<Op> ops) { return ops.begin()[random_() % ops.size()]; }

  std::mt19937 random_;
};

inline std::optional<Number> try_value(const Tree& tree, std::span<const int64_t> sizes) {
  try {
    return tree.value(sizes);
  } catch (const std::range_error&) {
    return std::nullopt;
  }
}

}  // namespace polytrace::guards
