// What a shape rule sees of a call. It names no libtorch type in full, so rules compile quickly.
#pragma once

#include <optional>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "guards/guard_set.h"

namespace c10 {
struct FunctionSchema;
}

namespace polytrace::rules {

struct SymbolicArgument;

using guards::Expr;
using Shape = std::vector<Expr>;
using Shapes = std::vector<Shape>;

// Thrown by a rule whose formula does not cover a call.
struct NotCovered : std::logic_error {
  using std::logic_error::logic_error;
};

// An argument, by its position or by its name in the schema.
struct Key {
  Key(int position) : position(position) {}
  Key(const char* name) : name(name) {}

  int position = -1;
  std::string_view name;
};

class Query {
 public:
  Query(const c10::FunctionSchema& schema, const SymbolicArgument* arguments,
        guards::GuardSet& guards)
      : schema_(schema), arguments_(arguments), guards_(guards) {}

  int argument_count() const;
  size_t result_count() const;
  // Whether the schema has the argument and the call passes something other than None.
  bool has(Key key) const;

  const Shape& shape(Key key) const;
  // One entry for each tensor of the argument, null for None.
  std::vector<const Shape*> shapes(Key key) const;
  bool holds_mask(Key key) const;
  int64_t element_bytes(Key tensor_or_dtype) const;
  bool is_int64(Key dtype) const;
  std::string_view text(Key key) const;

  // Empty when the argument is absent.
  std::span<const Expr> numbers(Key key) const;
  const Expr& number(Key key) const;
  // Of a list with one entry for each spatial axis, or a single one for all of them.
  Expr per_axis(Key key, size_t axis, const Expr& otherwise) const;

  // These pin a symbolic argument.
  bool flag(Key key) const;
  int64_t pin(const Expr& number) const;
  size_t dim(const Expr& number, size_t rank) const;
  size_t dim(const char* name, size_t rank) const { return dim(number(name), rank); }

  int64_t peek(const Expr& size) const { return std::get<int64_t>(guards_.peek(size)); }
  bool decide(const Expr& condition) const { return guards_.decide(condition); }
  bool implies(const Expr& condition) const { return guards_.implies(condition); }

  // Guards something that the operation demands.
  void require(const Expr& condition) const;
  // Returns the simpler of the two.
  Expr require_equal(const Expr& a, const Expr& b) const;
  void require_expands(const Shape& from, const Shape& to) const;
  Expr broadcast(const Expr& a, const Expr& b) const;
  Shape broadcast(const Shape& a, const Shape& b) const;

  // `min` and `max`, resolved where the guards so far settle them.
  Expr smaller(const Expr& a, const Expr& b) const;
  Expr larger(const Expr& a, const Expr& b) const;

 private:
  const SymbolicArgument* find(Key key) const;
  const SymbolicArgument& at(Key key) const;

  const c10::FunctionSchema& schema_;
  const SymbolicArgument* arguments_;
  guards::GuardSet& guards_;
};

Expr product(std::span<const Expr> sizes);
Shape to_shape(std::span<const Expr> sizes);
Shape without_last(const Shape& shape, size_t count);
// The size `count` places from the end: 1 is the last.
const Expr& from_end(const Shape& shape, size_t count);

// The rule of any operation whose results all have the shape of its first argument.
Shapes like_first(const Query& query);

}  // namespace polytrace::rules
