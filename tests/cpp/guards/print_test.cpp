#include "trees.h"

namespace polytrace::guards {
namespace {

void expect_texts(const std::vector<std::pair<Expr, std::string>>& rows) {
  for (const auto& [expr, text] : rows) EXPECT_EQ(to_string(expr, kNames), text);
}

TEST(Printing, Comparisons) {
  expect_texts({
      {eq(0, mod(h, 4)), "h % 4 == 0"},
      {negation(eq(mod(h, 4), 0)), "h % 4 != 0"},
      {negation(le(64, b)), "b < 64"},
      {le(h, 192), "h <= 192"},
      {lt(1, h), "h > 1"},
      {le(64, h), "h >= 64"},
      {lt(h, w), "h < w"},
      {lt(w, h), "h > w"},
      {eq(w, floor_div(h + 1, 2)), "(h + 1) // 2 == w"},
      {eq(h + 2, w), "h == w - 2"},
      {lt(true_div(h, w), real(1.5)), "h / w < 1.5"},
  });
}

TEST(Printing, Integers) {
  expect_texts({
      {-h, "-h"},
      {8 - h, "8 - h"},
      {w - 2 * h - 1, "w - 2 * h - 1"},
      {-h - w, "-h - w"},
      {2 * floor_div(h, 2), "2 * (h // 2)"},
      {-floor_div(h, 2), "-(h // 2)"},
      {floor_div(h * w, 4), "h * w // 4"},
      {floor_div(b, h * w), "b // (h * w)"},
      {min(3, h), "min(h, 3)"},
      {Expr::symbol(7), "s7"},
  });
}

TEST(Printing, Floats) {
  expect_texts({
      {h * real(2), "h * 2.0"},
      {Expr::make(Op::Pow, {h + 1, real(-0.5)}), "(h + 1) ** -0.5"},
      {real(1) - true_div(h, w), "1.0 - h / w"},
      {h - real(0.1), "h - 0.1"},
      {real(0.1) + (h + real(0.2)), "0.1 + (h + 0.2)"},
      {Expr::make(Op::Floor, {h * real(0.3)}), "floor(h * 0.3)"},
  });
}

TEST(Printing, Junctions) {
  const Expr either = Expr::make(Op::Or, {eq(h, w), eq(h, 1)});
  expect_texts({
      {Expr::make(Op::And, {either, lt(1, b)}), "b > 1 and (h == 1 or h == w)"},
      {negation(either), "h != 1 and h != w"},
  });
}

}  // namespace
}  // namespace polytrace::guards
