// Expressions over the sizes of a call's inputs, kept in a normal form.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

namespace polytrace::guards {

using Number = std::variant<int64_t, double, bool>;

enum class Type : uint8_t { Int, Float, Bool };

// Arithmetic is Python's: FloorDiv and Mod round toward minus infinity, TrueDiv gives a float.
// An int and a float give a float, in Min and Max too. Pow of ints is an int unless the exponent is
// always negative. Add, Mul, Min, Max, And and Or take two or more operands, from left to right.
enum class Op : uint8_t {
  Constant,
  Symbol,
  Add,
  Mul,
  FloorDiv,
  Mod,
  Min,
  Max,
  TrueDiv,
  Pow,
  ToFloat,
  Floor,
  Ceil,
  Eq,
  Ne,
  Lt,
  Le,
  And,
  Or,
  Not,
};

// Limits on one expression, counted as a tree.
inline constexpr size_t kMaxNodes = 2048;
inline constexpr size_t kMaxDepth = 64;

// Immutable, cheap to copy and safe to share between threads. `==` compares structure.
class Expr {
 public:
  Expr(int64_t value = 0) : value_(value) {}
  static Expr constant(Number value);
  // Symbol `index` stands for one size of one input.
  static Expr symbol(int index);
  // The simplifier: the only way to build a compound expression. It takes symbols to be at least 0
  // and divisors not to be 0, so `(a * b) // a` is `b`. Throws std::invalid_argument for a wrong
  // arity or type, std::domain_error for overflow or a division by the constant 0, and
  // std::length_error past kMaxNodes or kMaxDepth.
  static Expr make(Op op, std::vector<Expr> operands);

  Op op() const;
  Type type() const;
  std::span<const Expr> operands() const;
  std::optional<Number> as_constant() const;
  std::optional<int64_t> as_int() const;
  int symbol_index() const;
  // The highest index among the symbols inside, or -1.
  int last_symbol() const;

  // The same in every process.
  uint64_t hash() const;
  bool operator==(const Expr& other) const;

  // Throws std::domain_error on overflow, division by zero or a symbol that `sizes` lacks.
  Number evaluate(std::span<const int64_t> sizes) const;

 private:
  struct Node;
  friend Expr assemble(Op op, Type type, std::vector<Expr> operands);

  std::shared_ptr<const Node> node_;  // Null for an integer constant, which most sizes are.
  int64_t value_;
};

struct ExprHash {
  size_t operator()(const Expr& expr) const { return expr.hash(); }
};

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator-(const Expr& a);
Expr operator*(const Expr& a, const Expr& b);
Expr floor_div(const Expr& a, const Expr& b);
Expr ceil_div(const Expr& a, const Expr& b);  // Of ints.
Expr mod(const Expr& a, const Expr& b);
Expr min(const Expr& a, const Expr& b);
Expr max(const Expr& a, const Expr& b);
Expr eq(const Expr& a, const Expr& b);
Expr ne(const Expr& a, const Expr& b);
Expr lt(const Expr& a, const Expr& b);
Expr le(const Expr& a, const Expr& b);
Expr negation(const Expr& condition);

// As a person would write it in Python, given each symbol's name: `sample.size(2) % 4 == 0`.
std::string to_string(const Expr& expr, std::span<const std::string> symbol_names);

}  // namespace polytrace::guards
