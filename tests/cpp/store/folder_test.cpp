#include <sys/resource.h>
#include <unistd.h>

#include <csignal>

#include "support.h"

namespace polytrace::store::testing {
namespace {

constexpr uid_t kNobody = 65534;

class Folders : public InFolder {
 protected:
  // Two calls that miss.
  std::string warnings_of_misses() {
    return warnings_of([&] {
      for (const int rows : {7, 8}) {
        EXPECT_FALSE(finds(store, rows));
        store.save(sample(rows));
      }
    });
  }
};

// Permissions mean nothing to root.
class Unprivileged : public Folders {
 protected:
  void SetUp() override {
    if (getuid() != 0) return;
    ASSERT_EQ(chown(root.c_str(), kNobody, kNobody), 0);
    ASSERT_EQ(seteuid(kNobody), 0);
  }
  void TearDown() override {
    ASSERT_EQ(seteuid(getuid()), 0);
    fs::permissions(folder, fs::perms::owner_all);
  }
};

fs::perms mode_of(const fs::path& path) { return fs::status(path).permissions(); }

TEST_F(Folders, AreMadePrivate) {
  Store(folder / "deeper").save(sample());
  store.save(sample());
  EXPECT_EQ(mode_of(folder), fs::perms(0700));
  EXPECT_EQ(mode_of(folder / "deeper"), fs::perms(0700));
  EXPECT_EQ(mode_of(file_of(sample())), fs::perms(0600));
}

TEST_F(Folders, KeepTheModeThatTheirUserGaveThemAndMayBeLinks) {
  fs::create_directory(root / "real");
  fs::permissions(root / "real", fs::perms(0755));
  fs::create_directory_symlink("real", folder);
  EXPECT_EQ(warnings_of_misses(), "");
  EXPECT_TRUE(finds(store, 7));
  EXPECT_EQ(mode_of(folder), fs::perms(0755));
}

TEST_F(Folders, ThatOthersMayWriteToAreRefused) {
  store.save(sample(7));
  fs::permissions(folder, fs::perms(0770));
  EXPECT_THAT(warnings_of_misses(), IsOneWarning("other users may write"));
  EXPECT_EQ(files().size(), 1);
  EXPECT_EQ(mode_of(folder), fs::perms(0770));
}

TEST_F(Folders, ThatAnotherUserOwnsAreRefused) {
  if (getuid() != 0) GTEST_SKIP() << "only root can give a folder away";
  store.save(sample(7));
  ASSERT_EQ(chown(folder.c_str(), kNobody, kNobody), 0);
  EXPECT_THAT(warnings_of_misses(), IsOneWarning("another user owns"));
  EXPECT_EQ(files().size(), 1);
}

TEST_F(Folders, ThatAreFilesGetOneWarning) {
  write_file(folder, "mine");
  EXPECT_THAT(warnings_of_misses(), IsOneWarning("Not a directory"));
  EXPECT_EQ(read_file(folder), "mine");
}

TEST_F(Folders, ThatLinkToNothingGetOneWarning) {
  fs::create_directory_symlink("nothing", folder);
  EXPECT_THAT(warnings_of_misses(), IsOneWarning("link to nothing"));
}

TEST_F(Folders, ThatAreFullKeepNoPartOfAnEntryAndRecover) {
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit full{encode(sample(7)).size() - 1, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &full);
  const std::string warnings = warnings_of_misses();
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  EXPECT_THAT(warnings, IsOneWarning("cannot write an entry"));
  EXPECT_THAT(files(), ::testing::IsEmpty());
  store.save(sample(7));
  EXPECT_TRUE(finds(store, 7));
}

TEST_F(Unprivileged, AReadOnlyFolderStillServes) {
  store.save(sample(4));
  fs::permissions(folder, fs::perms(0500));
  EXPECT_THAT(warnings_of_misses(), IsOneWarning("Permission denied"));
  EXPECT_TRUE(finds(store, 4));
}

TEST_F(Unprivileged, AReadOnlyFolderOfFormat1ServesInSilence) {
  Folder::create(folder);
  write_file(file_of(sample(), 1), encode(sample(), 1));
  fs::permissions(folder, fs::perms(0500));
  EXPECT_EQ(warnings_of([&] { store.save(sample()); }), "");
  EXPECT_TRUE(finds(store, 4));
}

TEST_F(Unprivileged, DamageThatCannotBeRemovedIsReportedOnce) {
  store.save(sample(4));
  fs::resize_file(file_of(sample(4)), 3);
  fs::permissions(folder, fs::perms(0500));
  EXPECT_THAT(warnings_of([&] { EXPECT_FALSE(finds(store, 4) || finds(store, 100004)); }),
              IsOneWarning("truncated"));
}

TEST_F(Unprivileged, AnUnreadableEntryHeals) {
  store.save(sample(7));
  fs::permissions(file_of(sample(7)), fs::perms::none);
  EXPECT_THAT(warnings_of_misses(), IsOneWarning("may not be read"));
  EXPECT_TRUE(finds(store, 7));
}

TEST(FileNames, AreRecognizedOnlyAsWritten) {
  const std::string own = "000000000000000a-000000000000000b.v1.ptrace";
  EXPECT_EQ(FileName::parse(own).value_or(FileName{}).id, 11);
  EXPECT_TRUE(FileName::parse(own + ".0123456789abcdef.tmp"));
  for (const std::string& foreign :
       {own + ".bak", own + ".tmp", own.substr(1), "x" + own, std::string("a-b.v1.ptrace")}) {
    EXPECT_FALSE(FileName::parse(foreign)) << foreign;
  }
}

}  // namespace
}  // namespace polytrace::store::testing
