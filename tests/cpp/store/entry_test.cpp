#include <limits>

#include "reseal.h"
#include "support.h"

namespace polytrace::store::testing {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

void expect_refused(const graph::Specialization& invalid, const char* cause) {
  EXPECT_THAT([&] { decode(encode(invalid)); }, ThrowsMessage<Damaged>(HasSubstr(cause)));
}

graph::Specialization returning(std::vector<Operand> outputs) {
  graph::Specialization changed = sample();
  auto graph = std::make_shared<graph::Graph>(*changed.graph);
  graph->outputs = std::move(outputs);
  changed.graph = graph;
  return changed;
}

TEST(EntryFormat, KeepsEverything) {
  graph::Specialization saved = sample(4, std::string("a\xff\x1b[31m\n\0b", 10));
  saved.input_names[0] = "\xc3(";
  saved.reordered_from = 42;
  const Entry entry = decode(encode(saved));
  const graph::Specialization& read = entry.specialization;
  EXPECT_EQ(read.model, saved.model);
  EXPECT_EQ(read.input_names, saved.input_names);
  EXPECT_EQ(read.example_sizes, saved.example_sizes);
  EXPECT_EQ(read.guards[1].source, "net.py:9");
  EXPECT_EQ(hash(*read.graph), saved.graph_hash);
  EXPECT_EQ(id_of(read), id_of(saved));
  EXPECT_EQ(entry.id, id_of(saved));
  EXPECT_EQ(graph_name(read), 42);
  EXPECT_EQ(read.precedents, saved.precedents);
}

TEST(EntryFormat, TheFirstIsWrittenAsItWasAndHasNoPrecedents) {
  for (const fs::path& file : fs::directory_iterator(FIXTURES "/cache-format-1")) {
    graph::Specialization stored = decode(read_file(file)).specialization;
    stored.precedents = sample().precedents;
    EXPECT_EQ(encode(stored, 1), read_file(file));
  }
}

TEST(EntryFormat, LeavesOutPrecedentsPastTheLimitAndRefusesAFileWithMore) {
  graph::Specialization saved = sample();
  saved.precedents.clear();
  for (uint64_t key = 0; key < 20000; ++key) saved.precedents[key] = std::string(255, 'p');
  const std::string file = encode(saved);
  const Entry entry = decode(file);
  EXPECT_EQ(entry.id, id_of(sample()));
  EXPECT_THAT(entry.specialization.precedents.size(),
              ::testing::AllOf(::testing::Gt(15000), ::testing::Lt(kMaxPrecedentBytes / 255)));
  EXPECT_THAT([&] { decode(resealed(file + std::string(size_t{1} << 20, 'p'))); },
              ThrowsMessage<Damaged>(HasSubstr("larger than 4 MiB")));
}

TEST(EntryFormat, RefusesAPrecedentThatComesTwice) {
  graph::Specialization saved = sample();
  saved.precedents = {{1, ""}, {2, ""}};
  std::string file = encode(saved);
  file[file.size() - 9] = 1;
  EXPECT_THAT([&] { decode(resealed(file)); }, ThrowsMessage<Damaged>(HasSubstr("out of order")));
}

TEST(EntryFormat, KeepsEveryOperatorAndExtremeNumbers) {
  using guards::Op;
  const Expr a = Expr::symbol(0);
  const Expr b = Expr::symbol(1);
  const Expr ratio = Expr::make(Op::TrueDiv, {a, b});
  const Expr root = Expr::make(Op::Pow, {ratio, Expr::constant(0.5)});
  for (const Expr& expr :
       {Expr(std::numeric_limits<int64_t>::min()), Expr(std::numeric_limits<int64_t>::max()),
        Expr::constant(-0.0), Expr::constant(std::numeric_limits<double>::quiet_NaN()),
        min(a, b) - 3 * a * b, Expr::make(Op::ToFloat, {a}), Expr::make(Op::Floor, {root}),
        Expr::make(Op::Ceil, {root}), Expr::make(Op::Or, {ne(a, b), lt(root, ratio)}),
        Expr::make(Op::And, {le(a, 9), negation(lt(root, 2))})}) {
    const Entry entry = decode(encode(returning({number(expr)})));
    EXPECT_EQ(entry.specialization.graph->outputs[0].number, expr) << to_string(expr, {});
  }
}

TEST(EntryFormat, TakesTheGraphsHashAsStored) {
  graph::Specialization saved = sample();
  saved.graph_hash = 42;
  EXPECT_EQ(decode(encode(saved)).specialization.graph_hash, 42);
}

TEST(EntryFormat, RefusesEveryFlippedBitAndEveryTruncation) {
  const std::string sound = encode(sample());
  for (size_t place = 0; place < sound.size(); ++place) {
    EXPECT_THROW(decode(sound.substr(0, place)), Damaged) << place;
    for (int bit = 0; bit < 8; ++bit) {
      std::string flipped = sound;
      flipped[place] ^= 1 << bit;
      EXPECT_THROW(decode(flipped), Damaged) << place;
    }
  }
}

TEST(EntryFormat, RefusesOrCanUseWhatHasTheRightChecksums) {
  const std::string sound = encode(sample());
  size_t refused = 0;
  for (size_t place = kPreambleBytes; place < sound.size(); ++place) {
    for (const int byte : {0, 1, 3, 7, 9, 0x7f, 0xff}) {
      std::string changed = sound;
      changed[place] = static_cast<char>(byte);
      try {
        use(decode(resealed(changed)).specialization);
      } catch (const Damaged&) {
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, sound.size());
}

TEST(EntryFormat, RefusesWhatPointsNowhere) {
  expect_refused(returning({number(Expr::symbol(2))}), "a symbol is out of range");
  expect_refused(returning({{Kind::Value, 99}}), "a value is out of range");
  expect_refused(returning({{Kind::Value, -1}}), "a value is out of range");
  graph::Specialization numeric = sample();
  numeric.guards[0].condition = Expr::symbol(0);
  expect_refused(numeric, "no condition");
}

TEST(EntryFormat, RefusesWhatIsPastItsLimits) {
  Operand nested;
  for (size_t depth = 0; depth < kMaxListDepth; ++depth) nested = {Kind::List, 0, {}, "", {nested}};
  expect_refused(returning({nested}), "nested too deeply");
  expect_refused(sample(4, std::string(kMaxEntryBytes, 'm')), "larger than 16 MiB");

  const std::string sound = encode(sample());
  Writer crowded{sound.substr(0, head_end(sound, sound.size()))};
  crowded.natural(kMaxItems + 1);
  crowded.bytes.append(2 * kMaxItems, '\0');
  EXPECT_THAT([&] { decode(resealed(crowded.bytes)); }, ThrowsMessage<Damaged>(HasSubstr("items")));
}

}  // namespace
}  // namespace polytrace::store::testing
