#include "graph/hasher.h"
#include "support.h"

namespace polytrace::store::testing {
namespace {

using Lookup = InFolder;
using Eviction = InFolder;

class Precedents : public InFolder {
 protected:
  static graph::Specialization with(graph::Precedents precedents, graph::Specialization saved) {
    saved.precedents = std::move(precedents);
    return saved;
  }

  void expect_stored(const graph::Precedents& expected) {
    const auto look = [&] { EXPECT_EQ(store.precedents("Net.forward", "2.16.0"), expected); };
    EXPECT_EQ(warnings_of(look), "");
  }
};

TEST_F(Lookup, AMissMakesNoFolderAndSaysNothing) {
  EXPECT_EQ(warnings_of([&] { EXPECT_FALSE(finds(store, 4)); }), "");
  EXPECT_FALSE(fs::exists(folder));
}

TEST_F(Lookup, FindsAnEntryAtOtherSizesInAMovedFolder) {
  store.save(sample(4));
  store.save(sample(5));
  fs::rename(folder, root / "moved");
  Store moved(root / "moved");
  const auto found = moved.find("Net.forward", "2.16.0", sample_graph(100005), {{100005, 30}});
  EXPECT_EQ(id_of(found.value_or(sample(1))), id_of(sample(5)));
}

TEST_F(Lookup, NeedsTheModelTheVersionTheGuardsAndTheGraph) {
  store.save(sample(4));
  const std::vector<int64_t> sizes{4, 8};
  graph::Graph edited = sample_graph(4);
  EXPECT_TRUE(store.find("Net.forward", "2.16.0", edited, sizes));
  EXPECT_FALSE(store.find("Other.forward", "2.16.0", edited, sizes));
  EXPECT_FALSE(store.find("Net.forward", "2.17.0", edited, sizes));
  EXPECT_FALSE(finds(store, 5));
  edited.operations[2].operands[4].text = "bilinear";
  EXPECT_FALSE(store.find("Net.forward", "2.16.0", edited, sizes));
}

TEST_F(Lookup, OpensNoOtherModelsEntries) {
  store.save(sample(4, "Other.forward"));
  write_file(files().at(0), "damaged");
  EXPECT_EQ(warnings_of([&] { EXPECT_FALSE(finds(store, 4)); }), "");
}

TEST_F(Lookup, SavingAgainOnlyMarksTheUse) {
  store.save(sample());
  const fs::path file = file_of(sample());
  fs::create_hard_link(file, root / "same");
  const auto earlier = fs::last_write_time(file);
  store.save(sample());
  EXPECT_TRUE(fs::equivalent(file, root / "same"));
  EXPECT_GT(fs::last_write_time(file), earlier);
}

TEST_F(Lookup, SavingAgainRefillsAClearedFolder) {
  store.save(sample());
  fs::remove_all(folder);
  store.save(sample());
  EXPECT_TRUE(finds(store, 4));
}

class EachFormat : public InFolder, public ::testing::WithParamInterface<uint32_t> {};

INSTANTIATE_TEST_SUITE_P(Lookup, EachFormat, ::testing::Range(1U, kFormat + 1));

TEST_P(EachFormat, OpensTheCacheThatAReleaseStored) {
  fs::create_directory(folder, root);
  fs::copy(FIXTURES "/cache-format-" + std::to_string(GetParam()), folder);
  const Folder opened = Folder::create(folder);
  ASSERT_EQ(opened.entries().size(), 2);
  for (const File& file : opened.entries()) {
    const auto known = opened.read(file.name, Folder::Part::Whole).value_or(Entry{}).specialization;
    ASSERT_EQ(known.model, "Halver.forward");
    const int64_t side = known.example_sizes[2] + 40;
    const auto found = store.find(known.model, "2.16.0", *known.graph, {{5, 3, side, side, 5, 3}});
    EXPECT_EQ(found.value_or(sample()).graph_hash, known.graph_hash);
  }
}

TEST_F(Lookup, SavingReplacesAFileOfFormat1) {
  Folder::create(folder);
  for (int round = 0; round < 2; ++round) {  // An earlier release may write it again.
    write_file(file_of(sample(), 1), encode(sample(), 1));
    EXPECT_TRUE(finds(store, 4));
    store.save(sample());
    EXPECT_THAT(files(), ::testing::ElementsAre(file_of(sample())));
    EXPECT_EQ(read_file(file_of(sample())), encode(sample()));
  }
}

TEST_F(Lookup, FindsAGraphUnderOtherGuardsInEitherFormat) {
  EXPECT_FALSE(store.find_graph(sample(5)));
  for (const uint32_t format : {1U, kFormat}) {
    Folder::create(folder);
    write_file(file_of(sample(4), format), encode(sample(4), format));
    EXPECT_EQ(store.find_graph(sample(5)), sample(4).graph_hash);
    EXPECT_FALSE(store.find_graph(sample(5, "Other.forward")));
    fs::remove_all(folder);
  }
}

// The vector `minuend` less the other input, which is a matrix, viewed as `length`.
graph::Specialization difference(std::vector<std::string> names, int32_t minuend,
                                 const Expr& length, int64_t side) {
  graph::Graph graph{{{"float32", "cpu", 2}, {"float32", "cpu", 2}}};
  graph.inputs[minuend].rank = 1;
  graph.operations = {
      {"aten::sub", {{Kind::Value, minuend}, {Kind::Value, 1 - minuend}}, {{Kind::Value, 2}}},
      {"aten::view",
       {{Kind::Value, 2}, {Kind::List, 0, {}, "", {number(length)}}},
       {{Kind::Value, 3}}}};
  graph.outputs = {{Kind::Value, 3}};
  return {"Net.forward",
          "2.16.0",
          std::move(names),
          minuend == 0 ? std::vector<int64_t>{side, 1, side} : std::vector<int64_t>{1, side, side},
          {},
          std::make_shared<graph::Graph>(graph),
          hash(graph)};
}

TEST_F(Lookup, FindsAGraphWhoseInputsComeInAnotherOrder) {
  const graph::Specialization first = difference({"a", "b"}, 0, Expr::symbol(0), 8);
  store.save(first);
  // Either of the two equal sizes may stand for both.
  EXPECT_EQ(store.find_graph(difference({"b", "a"}, 1, Expr::symbol(1), 9)), first.graph_hash);
  EXPECT_EQ(store.find_graph(difference({"b", "a"}, 1, Expr::symbol(2), 9)), first.graph_hash);
  EXPECT_FALSE(store.find_graph(difference({"b", "a"}, 1, 9, 9)));
  EXPECT_FALSE(store.find_graph(difference({"a", "b"}, 1, Expr::symbol(2), 9)));
  EXPECT_FALSE(store.find_graph(difference({"b", "c"}, 1, Expr::symbol(2), 9)));
  EXPECT_FALSE(store.find_graph(difference({"a", "a"}, 1, Expr::symbol(2), 9)));
}

TEST_F(Precedents, AreThoseOfTheModelAndVersionWithTheLatestWinning) {
  expect_stored({});
  EXPECT_FALSE(fs::exists(folder));
  store.save(with({{1, "old"}, {2, "two"}}, sample(4)));
  store.save(with({{1, "new"}, {3, "three"}}, sample(5)));
  store.save(with({{4, "other model"}}, sample(4, "Other.forward")));
  graph::Specialization later = with({{5, "other version"}}, sample(4));
  later.torch_version = "2.17.0";
  store.save(later);
  expect_stored({{1, "new"}, {2, "two"}, {3, "three"}});
  EXPECT_TRUE(finds(store, 4));
  expect_stored({{1, "old"}, {2, "two"}, {3, "three"}});
}

TEST_F(Precedents, ComeFromAFewSoundEntriesAndLeaveDamageToALookup) {
  for (int rows = 1; rows <= 9; ++rows) store.save(with({{rows, ""}}, sample(rows)));
  fs::resize_file(file_of(sample(8)), 50);
  expect_stored({{3, ""}, {4, ""}, {5, ""}, {6, ""}, {7, ""}, {9, ""}});
  EXPECT_THAT(warnings_of([&] { finds(store, 8); }), IsOneWarning("truncated"));
}

TEST_F(Precedents, AreChosenByFileName) {
  store.save(sample());
  const uint64_t key = key_of("Net.forward", "2.16.0", sample_graph(4));
  EXPECT_EQ(key >> 32, model_key_of("Net.forward", "2.16.0"));
  EXPECT_THAT(Folder::create(folder).names(graph::to_hex(key).substr(0, 8)), ::testing::SizeIs(1));
  EXPECT_THAT(Folder::create(folder).names(graph::to_hex(~key).substr(0, 8)), ::testing::IsEmpty());
}

TEST_F(Precedents, OfAnUnusableFolderAreNone) {
  store.save(sample());
  fs::permissions(folder, fs::perms(0770));
  expect_stored({});
}

TEST_F(Precedents, AreWrittenAgainOnlyWhenThereAreMore) {
  store.save(with({}, sample()));
  store.save(with({{1, "one"}, {2, "two"}}, sample()));
  store.save(with({{3, "three"}}, sample()));
  expect_stored({{1, "one"}, {2, "two"}});
  EXPECT_EQ(files().size(), 1);
}

TEST_F(Eviction, TakesTheLeastRecentlyUsedAndNothingForeign) {
  Store three(folder, 3 * entry_size);
  for (const int rows : {1000, 1001, 1002}) three.save(sample(rows));
  write_file(folder / "notes.ptrace", std::string(10000, 'n'));
  EXPECT_TRUE(finds(three, 1000));
  three.save(sample(1001));
  three.save(sample(1003));
  EXPECT_THAT(files(),
              ::testing::UnorderedElementsAre(file_of(sample(1000)), file_of(sample(1001)),
                                              file_of(sample(1003)), folder / "notes.ptrace"));
}

TEST_F(Eviction, KeepsALargeFolderWithinTheLimitInBatches) {
  const uint64_t limit = 320 * entry_size;
  Store bounded(folder, limit);
  int batches = 0;
  uint64_t before = 0;
  for (int rows = 1000; rows < 1400; ++rows) {
    bounded.save(sample(rows));
    const uint64_t now = bytes_on_disk();
    ASSERT_LE(now, limit);
    batches += now <= std::exchange(before, now) ? 1 : 0;
  }
  EXPECT_EQ(batches, 4);
  EXPECT_TRUE(finds(bounded, 1399));
  EXPECT_FALSE(finds(bounded, 1000));
}

TEST_F(Eviction, AnEntryOverTheLimitDisplacesNothing) {
  Store one(folder, entry_size);
  one.save(sample(1000));
  EXPECT_THAT(warnings_of([&] { one.save(sample(1000, std::string(100, 'm'))); }),
              IsOneWarning("POLYTRACE_CACHE_MAX_SIZE"));
  EXPECT_THAT(files(), ::testing::ElementsAre(file_of(sample(1000))));
}

TEST_F(Eviction, AnEntryThatCouldNotBeReadIsNotWritten) {
  EXPECT_THAT(warnings_of([&] { store.save(sample(4, std::string(kMaxEntryBytes, 'm'))); }),
              IsOneWarning("larger than 16 MiB"));
  EXPECT_THAT(files(), ::testing::IsEmpty());
}

}  // namespace
}  // namespace polytrace::store::testing
