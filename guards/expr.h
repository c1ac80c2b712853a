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

// Immutable, cheap to copy and safe to share between threads. `==` compares structure.
class Expr {
 public:
  Expr(int64_t value = 0);
  static Expr constant(Number value);
  // Symbol `index` stands for one size of one input.
  static Expr symbol(int index);
  // The simplifier: the only way to build a compound expression.
  static Expr make(Op op, std::vector<Expr> operands);

  Op op() const;
  Type type() const;
  std::span<const Expr> operands() const;
  std::optional<Number> as_constant() const;
  std::optional<int64_t> as_int() const;
  int symbol_index() const;

  // The same in every process.
  uint64_t hash() const;
  bool operator==(const Expr& other) const;

  // Throws std::domain_error on overflow or division by zero.
  Number evaluate(std::span<const int64_t> sizes) const;

 private:
  struct Node;
  std::shared_ptr<const Node> node_;
};

Expr operator+(const Expr& a, const Expr& b);
Expr operator-(const Expr& a, const Expr& b);
Expr operator-(const Expr& a);
Expr operator*(const Expr& a, const Expr& b);
Expr floor_div(const Expr& a, const Expr& b);
Expr mod(const Expr& a, const Expr& b);
Expr min(const Expr& a, const Expr& b);
Expr max(const Expr& a, const Expr& b);
Expr eq(const Expr& a, const Expr& b);
Expr ne(const Expr& a, const Expr& b);
Expr lt(const Expr& a, const Expr& b);
Expr le(const Expr& a, const Expr& b);

// As a person would write it in Python, given each symbol's name: `sample.size(2) % 4 == 0`.
std::string to_string(const Expr& expr, std::span<const std::string> symbol_names);

}  // namespace polytrace::guards
