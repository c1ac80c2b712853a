// Also run under ThreadSanitizer, by tools/sanitize.
#include <thread>

#include "support.h"

namespace polytrace::store::testing {
namespace {

using Threads = InFolder;

// Calls `work` with 0, 1, ... 7 at once.
void in_threads(const auto& work) {
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int index = 0; index < 8; ++index) threads.emplace_back(work, index);
}

TEST_F(Threads, SaveAndFindTheSameEntries) {
  const auto work = [&](int) {
    for (int rows = 1; rows <= 20; ++rows) {
      store.save(sample(rows));
      EXPECT_TRUE(finds(store, rows));
    }
  };
  EXPECT_EQ(warnings_of([&] { in_threads(work); }), "");
  EXPECT_EQ(files().size(), 20);
}

TEST_F(Threads, EvictWhileOthersRead) {
  Store small(folder, 5 * entry_size);
  const auto work = [&](int thread) {
    for (int step = 0; step < 20; ++step) {
      small.save(sample(1000 + 20 * thread + step));
      finds(small, 1000 + step);
    }
  };
  EXPECT_EQ(warnings_of([&] { in_threads(work); }), "");
  EXPECT_EQ(files().size(), 5);
}

TEST_F(Threads, ShareOneWarningBetweenTheirStores) {
  write_file(folder, "a file");
  const auto work = [&](int) { Store(folder).save(sample()); };
  EXPECT_THAT(warnings_of([&] { in_threads(work); }), IsOneWarning("Not a directory"));
}

TEST_F(Threads, ShareOneWarningAboutADamagedEntry) {
  store.save(sample());
  write_file(file_of(sample()), "");
  const auto work = [&](int) { EXPECT_FALSE(finds(store, 4)); };
  EXPECT_THAT(warnings_of([&] { in_threads(work); }), IsOneWarning("truncated"));
}

}  // namespace
}  // namespace polytrace::store::testing
