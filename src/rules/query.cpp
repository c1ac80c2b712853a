// The parts of Query that need no libtorch. Those that read arguments are in shape_rules.cpp.
#include "rules/query.h"

#include <numeric>

namespace polytrace::rules {

const Expr& Query::number(Key key) const {
  const auto all = numbers(key);
  if (all.empty()) throw NotCovered("a number is missing");
  return all[0];
}

Expr Query::per_axis(Key key, size_t axis, const Expr& otherwise) const {
  const auto all = numbers(key);
  if (all.empty()) return otherwise;
  if (all.size() > 1 && axis >= all.size()) throw NotCovered("a list lacks an axis");
  return all[all.size() == 1 ? 0 : axis];
}

bool Query::flag(Key key) const {
  return has(key) && std::visit([](auto value) { return value != 0; }, guards_.pin(number(key)));
}

int64_t Query::pin(const Expr& number) const { return std::get<int64_t>(guards_.pin(number)); }

size_t Query::dim(const Expr& number, size_t rank) const {
  // A tensor of rank 0 accepts the dimensions 0 and -1.
  const int64_t count = std::max<int64_t>(static_cast<int64_t>(rank), 1);
  const int64_t index = pin(number);
  if (index < -count || index >= count) throw NotCovered("a dimension is out of range");
  return index < 0 ? index + count : index;
}

void Query::require(const Expr& condition) const {
  if (!decide(condition)) throw NotCovered("the operation accepted what its rule refuses");
}

Expr Query::require_equal(const Expr& a, const Expr& b) const {
  if (a != b) require(eq(a, b));
  return b.last_symbol() < a.last_symbol() ? b : a;
}

void Query::require_expands(const Shape& from, const Shape& to) const {
  for (size_t count = 1; count <= from.size(); ++count) {
    const Expr& size = from_end(from, count);
    const Expr target = count <= to.size() ? from_end(to, count) : 1;
    if (size == 1 || size == target) continue;
    // The result is the target either way, so a size of 1 need not be told apart.
    const Expr same = eq(size, target);
    require(peek(size) == 1 ? Expr::make(guards::Op::Or, {same, eq(size, 1)}) : same);
  }
}

Expr Query::broadcast(const Expr& a, const Expr& b) const {
  if (a == b || b == 1) return a;
  if (a == 1) return b;
  const int64_t left = peek(a);
  const int64_t right = peek(b);
  if (left != right) {
    require(eq(left == 1 ? a : b, 1));
    return left == 1 ? b : a;
  }
  if (left == 1 && implies(eq(b, 1))) return a;
  if (left == 1 && implies(eq(a, 1))) return b;
  return require_equal(a, b);
}

Shape Query::broadcast(const Shape& a, const Shape& b) const {
  Shape result = a.size() >= b.size() ? a : b;
  for (size_t count = std::min(a.size(), b.size()); count > 0; --count) {
    result[result.size() - count] = broadcast(from_end(a, count), from_end(b, count));
  }
  return result;
}

Expr Query::smaller(const Expr& a, const Expr& b) const {
  return implies(le(a, b)) ? a : implies(le(b, a)) ? b : min(a, b);
}

Expr Query::larger(const Expr& a, const Expr& b) const {
  return implies(le(b, a)) ? a : implies(le(a, b)) ? b : max(a, b);
}

Expr product(std::span<const Expr> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), Expr(1), std::multiplies());
}

Shape to_shape(std::span<const Expr> sizes) { return {sizes.begin(), sizes.end()}; }

Shape without_last(const Shape& shape, size_t count) {
  if (count > shape.size()) throw NotCovered("a tensor has too few dimensions");
  return to_shape(std::span(shape).first(shape.size() - count));
}

const Expr& from_end(const Shape& shape, size_t count) { return shape.at(shape.size() - count); }

Shapes like_first(const Query& query) { return Shapes(query.result_count(), query.shape(0)); }

}  // namespace polytrace::rules
