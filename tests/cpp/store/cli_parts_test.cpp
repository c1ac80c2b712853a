// What the command's own tests cannot reach through a model.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "tools/cli/alignment.h"
#include "tools/cli/text.h"

namespace polytrace::cli {
namespace {

using Lines = std::vector<std::string>;

size_t longest_common(const Lines& a, const Lines& b) {
  std::vector table(a.size() + 1, std::vector<size_t>(b.size() + 1));
  for (size_t i = 0; i < a.size(); ++i) {
    for (size_t j = 0; j < b.size(); ++j) {
      table[i + 1][j + 1] =
          a[i] == b[j] ? table[i][j] + 1 : std::max(table[i][j + 1], table[i + 1][j]);
    }
  }
  return table.back().back();
}

TEST(Align, FindsALongestCommonSubsequence) {
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed): the cases must repeat.
  const auto some_lines = [&] {
    Lines lines(random() % 14);
    for (std::string& line : lines) line = std::to_string(random() % 3);
    return lines;
  };
  for (int round = 0; round < 2000; ++round) {
    const Lines a = some_lines();
    const Lines b = some_lines();
    const Alignment alignment = align(a, b);
    ASSERT_EQ(alignment.pairs.size(), longest_common(a, b));
    std::pair last(-1, -1);
    for (const auto& pair : alignment.pairs) {
      ASSERT_TRUE(pair.first > last.first && pair.second > last.second);
      ASSERT_EQ(a.at(pair.first), b.at(pair.second));
      last = pair;
    }
  }
}

TEST(Align, PairsOnlyTheEndsPastItsBound) {
  Lines a(kMaxEdits, "a");
  Lines b(kMaxEdits + 5, "b");
  a.front() = b.front() = a.back() = b.back() = "same";
  const Alignment alignment = align(a, b);
  EXPECT_FALSE(alignment.shortest);
  EXPECT_EQ(alignment.pairs, (decltype(alignment.pairs){{0, 0}, {a.size() - 1, b.size() - 1}}));
}

TEST(Escapes, LeaveOnlyText) {
  EXPECT_EQ(printable("Größe 模型 🙂"), "Größe 模型 🙂");
  EXPECT_EQ(printable("\x1b[2J\n\xc2\x9b"), "\\x1b[2J\\x0a\\u009b");
  EXPECT_EQ(valid_utf8("a\xff\n\xc0\x80\xed\xa0\x80\xe2\x82"),
            "a\\xff\n\\xc0\\x80\\xed\\xa0\\x80\\xe2\\x82");
  EXPECT_EQ(xml_escaped("<a b='&'>\x01"), "&#60;a b=&#39;&#38;&#39;&#62;\\x01");
}

}  // namespace
}  // namespace polytrace::cli
