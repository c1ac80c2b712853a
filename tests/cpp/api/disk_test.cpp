// A second wrapper on the same folder stands for a restart.
#include <filesystem>
#include <fstream>

#include "tests/cpp/api/support.h"

namespace polytrace::testing {
namespace {

namespace fs = std::filesystem;

class DiskCache : public ApiTest {
 protected:
  void SetUp() override {
    std::string pattern = fs::temp_directory_path() / "polytrace-XXXXXX";
    ASSERT_NE(mkdtemp(pattern.data()), nullptr);
    folder = pattern;
  }
  void TearDown() override { fs::remove_all(folder); }

  // Of a new model with new weights.
  static Stats run_with(const Options& options, bool training = false) {
    Probe probe;
    probe->train(training);
    const auto fast = wrap(probe, options);
    expect_like_eager(fast, probe);
    const Tensor x = image(5, 11);
    EXPECT_TRUE(matches(fast(x), probe(x)));
    EXPECT_EQ(fast.stats().replays, 2) << fast.explain();
    return fast.stats();
  }

  fs::path folder;
};

TEST_F(DiskCache, OtherWeightsAreConfirmedAgainstTheStoredEntry) {
  EXPECT_EQ(run_with({.cache_dir = folder}).recordings, 1);
  const Stats restarted = run_with({.cache_dir = folder});
  EXPECT_EQ(restarted.recordings, 0);
  EXPECT_EQ(restarted.confirmations, 1);
  EXPECT_EQ(restarted.disk_hits, 1);
}

TEST_F(DiskCache, AnotherPathThroughTheModelIsRecorded) {
  run_with({.cache_dir = folder});
  const Stats changed = run_with({.cache_dir = folder}, /*training=*/true);
  EXPECT_EQ(changed.recordings, 1);
  EXPECT_EQ(changed.disk_hits, 0);
}

TEST_F(DiskCache, TheEnvironmentNamesTheFolderUnlessTheOptionTurnsItOff) {
  setenv("POLYTRACE_CACHE_DIR", folder.c_str(), /*overwrite=*/1);
  run_with({.cache_dir = fs::path()});
  EXPECT_TRUE(fs::is_empty(folder));
  run_with({});
  EXPECT_EQ(run_with({.cache_dir = folder}).disk_hits, 1);
}

TEST_F(DiskCache, AnUnusableFolderFailsNoCall) {
  std::ofstream(folder / "file") << "not a folder";
  EXPECT_EQ(run_with({.cache_dir = folder / "file"}).recordings, 1);
}

}  // namespace
}  // namespace polytrace::testing
