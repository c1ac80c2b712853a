#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "support.h"

namespace polytrace::store::testing {
namespace {

using Processes = InFolder;

// The child's status is 0 if `work` returns true.
pid_t spawn(const auto& work) {
  const pid_t child = fork();
  if (child < 0) throw std::runtime_error("cannot fork");
  if (child == 0) _exit(work() ? 0 : 1);
  return child;
}

int wait_for(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

void in_eight_processes(const auto& work) {
  const auto run = [&] {
    std::array<pid_t, 8> children{};
    for (int index = 0; index < 8; ++index) children[index] = spawn([&] { return work(index); });
    for (const pid_t child : children) EXPECT_EQ(wait_for(child), 0);
  };
  EXPECT_EQ(warnings_of(run), "");
}

void expect_all_sound(const fs::path& path) {
  const Folder opened = Folder::create(path);
  for (const File& file : opened.entries())
    EXPECT_TRUE(opened.read(file.name, Folder::Part::Whole));
}

TEST_F(Processes, EightWritersLoseNothing) {
  in_eight_processes([&](int writer) {
    bool all_found = true;
    for (int step = 1; step <= 10; ++step) {
      for (const int rows : {step, 100 * (writer + 1) + step}) {
        store.save(sample(rows));
        all_found &= finds(store, rows);
      }
    }
    return all_found;
  });
  EXPECT_EQ(files().size(), 10 + 8 * 10);
  expect_all_sound(folder);
}

TEST_F(Processes, EightWritersKeepToTheLimit) {
  Store bounded(folder, 6 * entry_size);
  in_eight_processes([&](int writer) {
    for (int step = 0; step < 20; ++step) {
      bounded.save(sample(1000 + 20 * writer + step));
      finds(bounded, 1000 + step);
    }
    return true;
  });
  EXPECT_THAT(files(), ::testing::SizeIs(::testing::AllOf(::testing::Gt(0), ::testing::Le(6))));
  expect_all_sound(folder);
}

TEST_F(Processes, AKilledWriterLosesNothingElseAndIsCleanedUpAfter) {
  store.save(sample());
  const auto temporaries = [&] {
    std::vector<fs::path> found = files();
    std::erase_if(found, [](const fs::path& file) { return file.extension() != ".tmp"; });
    return found;
  };
  const graph::Specialization large = sample(4, std::string(4 << 20, 'm'));
  for (int round = 0; round < 100 && temporaries().size() < 3; ++round) {
    const size_t before = temporaries().size();
    const pid_t writer = spawn([&] {
      for (int repeat = 0; repeat < 1000; ++repeat) {
        fs::remove(file_of(large));
        store.save(large);
      }
      return true;
    });
    for (int poll = 0; poll < 10000 && temporaries().size() == before; ++poll) usleep(100);
    kill(writer, SIGKILL);
    wait_for(writer);
    expect_all_sound(folder);
  }
  EXPECT_EQ(warnings_of([&] { EXPECT_TRUE(finds(store, 4)); }), "");
  // A fresh temporary file may belong to a living writer.
  ASSERT_EQ(temporaries().size(), 3);
  for (const fs::path& file : temporaries()) {
    fs::last_write_time(file, fs::last_write_time(file) - std::chrono::minutes(2));
  }
  EXPECT_TRUE(finds(store, 4));
  EXPECT_THAT(temporaries(), ::testing::IsEmpty());
}

}  // namespace
}  // namespace polytrace::store::testing
