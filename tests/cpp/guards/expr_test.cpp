#include <limits>

#include "guards/interval.h"
#include "trees.h"

namespace polytrace::guards {
namespace {

constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();
constexpr int64_t kSmallest = std::numeric_limits<int64_t>::min();

void expect_fixed_point(const Expr& expr) {
  if (expr.operands().empty()) return;
  EXPECT_EQ(Expr::make(expr.op(), {expr.operands().begin(), expr.operands().end()}), expr);
  for (const Expr& operand : expr.operands()) expect_fixed_point(operand);
}

bool same_bits(Number x, Number y) {
  if (x != y) return false;
  const double* value = std::get_if<double>(&x);
  return value == nullptr || std::signbit(*value) == std::signbit(std::get<double>(y));
}

TEST(Simplifier, KeepsTheValueOfRandomTrees) {
  Trees trees(1);
  int compared = 0;
  for (int round = 0; round < 12000; ++round) {
    const Tree tree = round % 3 == 0 ? trees.condition(3) : trees.number(1 + round % 4);
    if (!try_value(tree, trees.sizes(1, 20))) continue;
    const Expr expr = tree.simplified();
    expect_fixed_point(expr);
    const Interval range = range_of(expr);
    for (int point = 0; point < 6; ++point) {
      const auto sizes = trees.sizes(0, point < 3 ? 4 : 40);
      const auto expected = try_value(tree, sizes);
      if (!expected) continue;
      ASSERT_TRUE(same_bits(expr.evaluate(sizes), *expected))
          << "round " << round << ": " << to_string(expr, kNames);
      const double value = std::visit([](auto x) { return static_cast<double>(x); }, *expected);
      ASSERT_TRUE(range.low <= value && value <= range.high) << to_string(expr, kNames);
      ++compared;
    }
  }
  EXPECT_GT(compared, 50000);
}

TEST(Simplifier, GivesEqualPolynomialsOneForm) {
  EXPECT_EQ((h + 1) * (h - 1), h * h - 1);
  EXPECT_EQ((w * h + b).hash(), (b + h * w).hash());
  EXPECT_EQ(h + w - h - w, Expr(0));
  EXPECT_EQ(Expr::make(Op::Pow, {h, 2}), h * h);
  EXPECT_EQ(min(h, w), min(w, h));
  EXPECT_EQ(max(h + 1, h), h + 1);
}

TEST(Simplifier, DividesExactly) {
  EXPECT_EQ(floor_div(b * h * w * 32, b * 32), h * w);
  EXPECT_EQ(floor_div(2 * h + 4, 2), h + 2);
  EXPECT_EQ(floor_div(b * (h - 2) * (w - 2), b * (h - 2)), w - 2);
  EXPECT_EQ(floor_div(6 * b * h, 4 * b), floor_div(3 * h, 2));
  EXPECT_EQ(mod(b * (h - 2) * w, h - 2), Expr(0));
}

TEST(Simplifier, MergesDivisionsAndReducesRemainders) {
  EXPECT_EQ(floor_div(floor_div(h + 1, 2) + 1, 2), floor_div(h + 3, 4));
  EXPECT_EQ(floor_div(h - 1, 2) + 1, ceil_div(h, 2));
  EXPECT_EQ(mod(4 * w + h + 9, 4), mod(h + 1, 4));
  EXPECT_EQ(mod(mod(h, 8), 4), mod(h, 4));
  EXPECT_EQ(mod(h + mod(-h, 4), 4), Expr(0));
}

TEST(Simplifier, NormalizesComparisons) {
  EXPECT_EQ(lt(2 * h, 9), le(h, 4));
  EXPECT_EQ(negation(lt(h, w)), le(w, h));
  EXPECT_EQ(eq(2 * floor_div(h + 1, 2), h), eq(mod(h, 2), 0));
  EXPECT_EQ(eq(mod(h, 2), 1), ne(mod(h, 2), 0));
  EXPECT_EQ(lt(1, floor_div(h + 1, 2)), le(3, h));
  EXPECT_EQ(eq(2 * h, 7), Expr::constant(false));
  EXPECT_EQ(negation(lt(true_div(h, w), real(2))), le(real(2), true_div(h, w)));
}

// The expected values are Python's.
TEST(Arithmetic, RoundsAsPythonDoes) {
  EXPECT_EQ(floor_div(-7, 2), Expr(-4));
  EXPECT_EQ(mod(-7, 2), Expr(1));
  EXPECT_EQ(mod(7, -2), Expr(-1));
  EXPECT_EQ(floor_div(1, real(0.1)), real(9));
  EXPECT_EQ(mod(real(-1), real(0.3)), real(0.19999999999999996));
  EXPECT_EQ(true_div(9007199254740993, 3), real(3002399751580331.0));
  EXPECT_EQ(true_div(0, -5), real(-0.0));
  EXPECT_EQ(real(-0.0) - 0, real(-0.0));
  EXPECT_EQ(eq(9007199254740993, real(9007199254740992.0)), Expr::constant(false));
  EXPECT_EQ(Expr::make(Op::Pow, {2, -1}), real(0.5));
  EXPECT_EQ(Expr::make(Op::Pow, {2, 62}), Expr(int64_t{1} << 62));
  EXPECT_EQ(Expr::make(Op::Ceil, {real(-1.5)}), Expr(-1));
}

TEST(Arithmetic, DoesNotTurnNotBelowIntoAboveForNan) {
  const Expr nan_at_zero = h * real(kInfinity);
  const std::vector<int64_t> sizes = {0, 0, 0};
  EXPECT_EQ(negation(lt(nan_at_zero, 1)).evaluate(sizes), Number(true));
  EXPECT_EQ(le(1, nan_at_zero).evaluate(sizes), Number(false));
}

TEST(BadInput, IsRefusedByItsKind) {
  EXPECT_THROW(Expr::make(Op::Add, {h}), std::invalid_argument);
  EXPECT_THROW(Expr::make(Op::Symbol, {}), std::invalid_argument);
  EXPECT_THROW(Expr::make(Op::And, {h, w}), std::invalid_argument);
  EXPECT_THROW(lt(h, w) + 1, std::invalid_argument);
  EXPECT_THROW(Expr::symbol(-1), std::invalid_argument);
  EXPECT_THROW(floor_div(h, 0), std::domain_error);
  EXPECT_THROW(h * kLargest * 2, std::domain_error);
  EXPECT_THROW(floor_div(kSmallest, -1), std::domain_error);
  EXPECT_THROW(Expr::make(Op::Floor, {real(1e30)}), std::domain_error);
  EXPECT_THROW(w.evaluate(std::vector<int64_t>{1, 2}), std::domain_error);
  EXPECT_THROW(mod(h, w - 1).evaluate(std::vector<int64_t>{1, 1, 1}), std::domain_error);
}

TEST(BadInput, CannotGrowAnExpressionWithoutBound) {
  const auto repeat = [](Expr expr, const auto& step) {
    for (int index = 0; index < 100; ++index) expr = step(expr, Expr::symbol(index));
  };
  EXPECT_THROW(repeat(1, [](const Expr& e, const Expr& s) { return e * (s + 1); }),
               std::length_error);
  EXPECT_THROW(repeat(h, [](const Expr& e, const Expr&) { return e * e; }), std::length_error);
  EXPECT_THROW(repeat(h, [](const Expr& e, const Expr& s) { return true_div(s, e); }),
               std::length_error);
}

TEST(BadInput, RandomOperandListsGiveANormalFormOrAnError) {
  Trees trees(2);
  const std::vector<Expr> leaves = {b,
                                    h,
                                    w,
                                    0,
                                    1,
                                    -1,
                                    2,
                                    3,
                                    4,
                                    kLargest,
                                    kSmallest,
                                    kLargest / 2,
                                    int64_t{1} << 52,
                                    real(0.5),
                                    real(-0.0),
                                    real(1e308),
                                    real(kInfinity),
                                    real(std::nan("")),
                                    Expr::constant(true)};
  int built = 0;
  for (int round = 0; round < 400; ++round) {
    std::vector<Expr> pool = leaves;
    for (int step = 0; step < 100; ++step) {
      std::vector<Expr> operands(trees.between(0, 5) == 0 ? trees.between(0, 3) : 2);
      for (Expr& operand : operands) operand = pool[trees.between(0, std::ssize(pool) - 1)];
      try {
        pool.push_back(Expr::make(static_cast<Op>(trees.between(0, 20)), operands));
      } catch (const std::logic_error&) {
        continue;
      }
      expect_fixed_point(pool.back());
      EXPECT_FALSE(to_string(pool.back(), kNames).empty());
      ++built;
    }
  }
  EXPECT_GT(built, 10000);
}

}  // namespace
}  // namespace polytrace::guards
