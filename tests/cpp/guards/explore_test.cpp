// The explorer on made-up models, against going through every size.
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "explore/explorer.h"

namespace polytrace::explore {
namespace {

using guards::Expr;

// A tensor of 2 * height by width * frames + 1, and one of frames.
Probe inputs(const Size& size) { return {{2 * size[0], size[1] * size[2] + 1, size[2]}}; }

Expr random_condition(std::mt19937& random) {
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  const auto symbol = [&] { return Expr::symbol(static_cast<int>(below(3))); };
  Expr subject = symbol();
  if (below(2) == 0) subject = below(2) == 0 ? subject * symbol() : subject + symbol();
  const int64_t divisor = 2 + below(9);
  return below(2) == 0 ? eq(mod(subject, divisor), below(divisor)) : lt(subject, below(200));
}

// A tree of three levels, whose node `n` has the children 2n + 1 and 2n + 2.
struct MadeUpModel {
  explicit MadeUpModel(int seed) {
    std::mt19937 random(seed);
    for (int node = 0; node < 7; ++node) tests.push_back(random_condition(random));
  }

  template <class Decide>
  size_t leaf(Decide&& decide) const {
    size_t node = 0;
    while (node < tests.size()) node = 2 * node + (decide(tests[node]) ? 1 : 2);
    return node;
  }
  size_t leaf_at(const Size& size) const {
    return leaf(
        [&](const Expr& test) { return std::get<bool>(test.evaluate(inputs(size).sizes)); });
  }
  Outcome run(const Size& size) const {
    guards::GuardSet found(inputs(size).sizes, [] { return "model.py:1"; });
    leaf([&](const Expr& test) { return found.decide(test); });
    return {.guards = found.guards(), .sizes = inputs(size).sizes};
  }

  std::vector<Expr> tests;
};

TEST(Explorer, RunsEachPathOnceAndTellsEachApart) {
  const Ranges ranges{{"height", 8, 30}, {"width", 8, 30}, {"frames", 1, 5}};
  for (int seed = 0; seed < 40; ++seed) {
    const MadeUpModel model(seed);
    std::set<size_t> all;
    for (const int64_t height : ranges[0].values) {
      for (const int64_t width : ranges[1].values) {
        for (const int64_t frames : ranges[2].values)
          all.insert(model.leaf_at({height, width, frames}));
      }
    }
    std::multiset<size_t> ran;
    const auto run = [&](const Size& size) {
      ran.insert(model.leaf_at(size));
      return model.run(size);
    };
    Space space(ranges, inputs);
    Explorer explorer(space, run, "model");
    EXPECT_EQ(ran, std::multiset(all.begin(), all.end())) << "seed " << seed;
    EXPECT_TRUE(explorer.holes().empty()) << "seed " << seed;
    std::set<size_t> told;
    for (const Size& size : explorer.telling_sizes()) told.insert(model.leaf_at(size));
    EXPECT_EQ(told, all) << "seed " << seed;
  }
}

TEST(Space, ForeseesRoundedProductsAndAsksForTheRest) {
  const auto sizes_at = [](const Size& s) {
    return Probe{{s[0] * s[1] / 4, (s[0] * s[1] + 15) / 16, (s[0] / 16) * (s[1] / 16) + s[2],
                  std::max(s[0], s[1])}};
  };
  Space space({{"height", 8, 256}, {"width", 8, 256}, {"tokens", 1, 308}}, sizes_at);
  for (int symbol = 0; symbol < 4; ++symbol) {
    EXPECT_EQ(space.irregular_axes_of(Expr::symbol(symbol)), symbol < 3 ? 0U : 0b11U) << symbol;
    for (const Size& size : {Size{255, 253, 77}, Size{9, 11, 1}, Size{101, 256, 308}})
      EXPECT_EQ(space.value_of(symbol, size), sizes_at(size).sizes[symbol]) << size;
  }
}

TEST(Axis, RefusesAnEmptyOrEndlessRange) {
  EXPECT_THROW(Axis("height", 9, 8), std::invalid_argument);
  EXPECT_THROW(Axis("height", 1, 8, 0), std::invalid_argument);
  EXPECT_THROW(Axis("height", 1, int64_t{1} << 30), std::invalid_argument);
  EXPECT_EQ(Axis("height", 8, 30, 8).values, (std::vector<int64_t>{8, 16, 24}));
}

}  // namespace
}  // namespace polytrace::explore
