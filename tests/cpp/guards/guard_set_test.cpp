#include "guards/guard_set.h"

#include <gmock/gmock.h>

#include "trees.h"

namespace polytrace::guards {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using Sizes = std::vector<int64_t>;

GuardSet at(Sizes example) {
  return {std::move(example), [] { return std::string("model.py:1"); }};
}

std::vector<std::string> listed(const GuardSet& set) {
  std::vector<std::string> texts;
  for (const Guard& guard : set.guards()) texts.push_back(to_string(guard.condition, kNames));
  return texts;
}

// Asks random questions, and returns them.
std::vector<Tree> interrogate(Trees& trees, GuardSet& set, const Sizes& example, int count) {
  std::vector<Tree> asked;
  while (std::ssize(asked) < count) {
    const bool pins = trees.between(0, 9) == 0;
    Tree tree = pins ? trees.number(2) : trees.condition(static_cast<int>(trees.between(1, 3)));
    const auto expected = try_value(tree, example);
    // Pinning a float zero also pins its sign, which may guard more than its value.
    if (!expected || *expected == Number(0.0)) continue;
    EXPECT_EQ(pins ? set.pin(tree.simplified()) : set.decide(tree.simplified()), *expected);
    asked.push_back(std::move(tree));
  }
  return asked;
}

TEST(GuardSet, AdmitsExactlyTheSizesThatAnswerAlike) {
  Trees trees(3);
  int admitted = 0;
  int refused = 0;
  for (int round = 0; round < 1500; ++round) {
    const Sizes example = trees.sizes(round % 8 == 0 ? 0 : 1, round % 2 == 0 ? 4 : 12);
    GuardSet set = at(example);
    const std::vector<Tree> asked = interrogate(trees, set, example, 1 + round % 8);
    const std::vector<Guard> guards = set.guards();
    ASSERT_TRUE(admits(guards, example));
    const Tree probe = trees.number(3);
    for (int point = 0; point < 40; ++point) {
      Sizes sizes = example;
      for (int64_t& size : sizes) size = trees.between(0, 1) == 0 ? size : trees.between(0, 16);
      bool alike = true;
      bool defined = true;
      for (size_t i = 0; i < sizes.size(); ++i) alike &= (sizes[i] == 0) == (example[i] == 0);
      for (const Tree& tree : asked) {
        const auto value = try_value(tree, sizes);
        defined &= value.has_value();
        alike &= value == tree.value(example);
      }
      if (!defined) continue;
      ASSERT_EQ(admits(guards, sizes), alike)
          << ::testing::PrintToString(std::tuple(example, sizes, listed(set)));
      (alike ? admitted : refused) += sizes != example ? 1 : 0;
      if (const auto value = alike ? try_value(probe, sizes) : std::nullopt) {
        ASSERT_EQ(set.substitute(probe.simplified()).evaluate(sizes), *value);
      }
    }
  }
  EXPECT_GT(admitted, 10000);
  EXPECT_GT(refused, 10000);
}

TEST(GuardSet, AddsNothingForWhatAlwaysHolds) {
  GuardSet set = at({2, 9, 12});
  EXPECT_TRUE(set.decide(le(h, 2 * floor_div(h + 1, 2))));
  EXPECT_TRUE(set.decide(le(h, h * w)));
  EXPECT_TRUE(set.decide(lt(0, b * floor_div(h + 3, 4))));
  EXPECT_TRUE(set.decide(le(min(h, 3), h)));
  EXPECT_FALSE(set.decide(eq(h, -1)));
  EXPECT_FALSE(set.decide(lt(h * real(0.5), real(0.25))));
  EXPECT_THAT(listed(set), IsEmpty());
}

TEST(GuardSet, UsesDivisibilityWithoutRewritingExpressions) {
  GuardSet set = at({1, 16, 16});
  EXPECT_TRUE(set.decide(eq(mod(h, 4), 0)));
  EXPECT_TRUE(set.implies(eq(2 * floor_div(h + 3, 4), floor_div(h + 1, 2))));
  EXPECT_TRUE(set.implies(eq(mod(h, 2), 0)));
  EXPECT_TRUE(set.implies(eq(mod(h * w, 2), 0)));
  EXPECT_TRUE(set.implies(lt(3, h)));
  EXPECT_FALSE(set.implies(eq(mod(h, 8), 0)));
  EXPECT_EQ(set.substitute(floor_div(h + 3, 4)), floor_div(h + 3, 4));
  EXPECT_THAT(listed(set), ElementsAre("h % 4 == 0"));
}

TEST(GuardSet, UsesIndivisibility) {
  GuardSet set = at({1, 9, 16});
  EXPECT_FALSE(set.decide(eq(mod(h, 4), 0)));
  EXPECT_TRUE(set.implies(ne(mod(h, 8), 0)));
  EXPECT_FALSE(set.implies(ne(mod(h, 2), 0)));
}

TEST(GuardSet, ReplacesLaterSymbolsByEarlierOnes) {
  GuardSet set = at({5, 5, 3});
  EXPECT_TRUE(set.decide(eq(w, floor_div(h + 1, 2))));
  EXPECT_TRUE(set.decide(eq(h, b)));
  EXPECT_EQ(set.substitute(h + w), b + floor_div(b + 1, 2));
  EXPECT_EQ(set.pin(b + 1), Number(int64_t{6}));
  EXPECT_EQ(set.substitute(h * w), Expr(15));
}

TEST(GuardSet, DropsGuardsThatLaterOnesImply) {
  GuardSet set = at({2, 16, 7});
  for (const Expr& condition :
       {lt(h, 128), eq(mod(h, 2), 0), lt(b * w, 100), ne(b, 1), lt(h, 64), eq(mod(h, 4), 0)}) {
    EXPECT_TRUE(set.decide(condition));
  }
  set.pin(b);
  set.pin(w);
  EXPECT_THAT(listed(set), ElementsAre("h < 64", "h % 4 == 0", "b == 2", "w == 7"));
}

TEST(GuardSet, StatesTheEndOfARangeAsABound) {
  GuardSet set = at({2, 16, 2});
  EXPECT_FALSE(set.decide(eq(b, 1)));
  EXPECT_FALSE(set.decide(eq(h, 1)));
  EXPECT_FALSE(set.decide(eq(ceil_div(h, 4), 1)));
  EXPECT_TRUE(set.decide(eq(ceil_div(w, 4), 1)));
  EXPECT_THAT(listed(set), ElementsAre("b > 1", "h > 4", "w <= 4"));
}

TEST(GuardSet, LocatesOnlyNewGuards) {
  int line = 0;
  GuardSet set({2, 16, 7}, [&] { return "model.py:" + std::to_string(++line); });
  for (const Expr& condition : {lt(0, h), lt(h, 64), lt(h, 64), lt(h, 128), lt(1, w)})
    set.decide(condition);
  EXPECT_EQ(line, 2);
  EXPECT_EQ(to_string(set.guards().at(1), kNames), "w > 1  (model.py:2)");
}

TEST(GuardSet, AdmitsAnEmptySizeOnlyWhereTheExampleHadOne) {
  const GuardSet set = at({0, 4, 4});
  EXPECT_THAT(listed(set), ElementsAre("b == 0"));
  EXPECT_EQ(set.substitute(b * h + w), w);
  const std::vector<Guard> guards = set.guards();
  EXPECT_TRUE(admits(guards, Sizes{0, 9, 1}));
  EXPECT_EQ(first_broken(guards, Sizes{1, 4, 4}), guards.data());
  EXPECT_FALSE(admits(guards, Sizes{0, 0, 4}));
  EXPECT_EQ(first_broken(guards, Sizes{0, 0, 4}), nullptr);
}

TEST(GuardSet, PinsTheSignOfZero) {
  GuardSet set = at({1, 5, 1});
  set.pin((h - 3) * real(0));
  EXPECT_FALSE(admits(set.guards(), Sizes{1, 2, 1}));
}

TEST(Guard, IsBrokenWhereItCannotBeEvaluated) {
  const std::vector<Guard> guards = {{eq(mod(h, w - 1), 0), ""}};
  EXPECT_TRUE(admits(guards, Sizes{1, 4, 3}));
  EXPECT_FALSE(admits(guards, Sizes{1, 4, 1}));
  EXPECT_FALSE(admits(guards, Sizes{1, 4}));
}

}  // namespace
}  // namespace polytrace::guards
