#include <sys/stat.h>

#include <functional>

#include "support.h"

namespace polytrace::store::testing {
namespace {

using Path = const fs::path&;

struct Harm {
  const char* name;
  const char* cause;
  std::function<void(Path)> apply;
};

std::function<void(Path)> overwrite(int64_t place, char byte) {
  return [=](Path file) {
    std::string bytes = read_file(file);
    bytes[place < 0 ? bytes.size() + place : place] = byte;
    write_file(file, bytes);
  };
}

std::function<void(Path)> resize(uint64_t size) {
  return [=](Path file) { fs::resize_file(file, size); };
}

std::function<void(Path)> replace(const std::function<void(Path)>& make) {
  return [=](Path file) {
    fs::rename(file, file.parent_path() / "../original");
    make(file);
  };
}

std::vector<Harm> harms() {
  return {
      {"Empty", "truncated", resize(0)},
      {"CutInThePreamble", "truncated", resize(20)},
      {"CutInTheBody", "truncated", resize(encode(sample()).size() - 1)},
      {"Extended", "after its end", resize(5000)},
      {"Oversized", "larger than 16 MiB", resize(uint64_t{8} << 30)},
      {"WrongMagic", "not a polytrace entry", overwrite(0, 'x')},
      {"FormatZero", "no format", overwrite(8, 0)},
      {"NewerFormat", "newer format 3", overwrite(8, 3)},
      {"OlderFormat", "after its end", overwrite(8, 1)},
      {"ChangedHead", "checksum", overwrite(62, '!')},
      {"ChangedBody", "checksum", overwrite(-1, '!')},
      {"Misnamed", "another entry's name", [](Path file) { write_file(file, encode(sample(5))); }},
      {"Link", "not a regular",
       replace([](Path file) { fs::create_symlink("../original", file); })},
      {"Fifo", "not a regular", replace([](Path file) { mkfifo(file.c_str(), 0600); })},
      {"Folder", "not a regular", replace([](Path file) { fs::create_directory(file); })},
  };
}

class EachHarm : public InFolder, public ::testing::WithParamInterface<Harm> {};

TEST_P(EachHarm, IsAMissWithOneWarningAndHeals) {
  store.save(sample());
  GetParam().apply(file_of(sample()));
  const auto call_twice = [&] {
    EXPECT_FALSE(finds(store, 4));
    EXPECT_FALSE(finds(store, 4));
    store.save(sample());
    EXPECT_TRUE(finds(store, 4));
  };
  EXPECT_THAT(warnings_of(call_twice), IsOneWarning(GetParam().cause));
  EXPECT_EQ(read_file(file_of(sample())), encode(sample()));
}

INSTANTIATE_TEST_SUITE_P(Damage, EachHarm, ::testing::ValuesIn(harms()),
                         [](const auto& test) { return test.param.name; });

using Damage = InFolder;

TEST_F(Damage, SeveralEntriesShareOneWarning) {
  for (const int rows : {4, 5, 6}) store.save(sample(rows));
  std::ranges::for_each(files(), resize(50));
  EXPECT_THAT(warnings_of([&] { finds(store, 4); }), IsOneWarning("2 more"));
  EXPECT_THAT(files(), ::testing::IsEmpty());
}

TEST_F(Damage, ANewerEntryIsKeptAndIsNoNewsBesideAHit) {
  store.save(sample());
  write_file(file_of(sample(), 3), "from the future");
  EXPECT_EQ(warnings_of([&] { EXPECT_TRUE(finds(store, 4)); }), "");
  EXPECT_THAT(warnings_of([&] { finds(store, 5); }), IsOneWarning("newer format 3"));
  EXPECT_EQ(read_file(file_of(sample(), 3)), "from the future");
}

TEST_F(Damage, ANewerEntryUnderOurNameMovesToItsOwn) {
  store.save(sample());
  overwrite(8, 3)(file_of(sample()));
  warnings_of([&] { finds(store, 4); });
  EXPECT_THAT(files(), ::testing::ElementsAre(file_of(sample(), 3)));
}

TEST_F(Damage, NothingIsWrittenThroughALink) {
  Folder::create(folder);
  write_file(root / "precious", "mine");
  fs::create_symlink(root / "precious", file_of(sample()));
  store.save(sample());
  EXPECT_EQ(read_file(root / "precious"), "mine");
  EXPECT_TRUE(finds(store, 4));
}

TEST_F(Damage, AFullFolderInAnEntrysPlaceIsLeftAlone) {
  Folder::create(folder);
  fs::create_directories(file_of(sample()) / "inside");
  const auto call = [&] {
    EXPECT_FALSE(finds(store, 4));
    store.save(sample());
  };
  EXPECT_THAT(warnings_of(call), IsOneWarning("not a regular file"));
  EXPECT_TRUE(fs::exists(file_of(sample()) / "inside"));
  EXPECT_EQ(files().size(), 1);
}

}  // namespace
}  // namespace polytrace::store::testing
