#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "store/counter_file.h"
#include "store/ledger.h"
#include "support.h"

namespace polytrace::store::testing {
namespace {

using ::testing::ElementsAre;
using namespace std::chrono_literals;

class Counters : public InFolder {
 protected:
  std::vector<ProcessCounters> read() const { return read_counters(Folder::create(folder)); }

  static void fall_back(Ledger& ledger, uint64_t topic) {
    ledger.count(Outcome::Fallback);
    ledger.charge(ledger.post({topic, 0}, {.cause = "it reads", .calls = 1}).line, 1ms);
  }
};

TEST(Summary, NamesTheLargestCostsAndSumsTheRest) {
  Account account{"Net.forward", {5, 1, 2, 0, 3}, 500ms};
  account.costs = {{Outcome::Confirmation, "a", "", "rarely needed", false, 1, 10ms},
                   {Outcome::Fallback, "b", "from here", "Mend it.", false, 3, 300ms},
                   {Outcome::Recording, "c", "", "", true, 2, 100ms},
                   {Outcome::Fallback, "d", "", "", false, 0, 80ms},
                   {Outcome::Fallback, "e", "", "", false, 0, 10ms}};
  EXPECT_THAT(
      summarize(account, /*full=*/false),
      ElementsAre(
          "Net.forward: 5 replays, 1 confirmation, 2 recordings, 0 fallbacks, 3 partial calls",
          "   50%  of 1.0 s replayed", "   30%  eager in 3 calls because b", "        from here",
          "        Mend it.", "   10%  2 recordings, the latest because c",
          "    8%  eager in submodules because d", "    2%  2 other causes"));
  EXPECT_EQ(summarize(account, /*full=*/true).size(), 9);
}

TEST_F(Counters, ALedgerIsBoundedAndLosesNoCall) {
  Ledger ledger("Net.forward", folder, 4);
  std::vector<std::jthread> threads;
  threads.reserve(4);
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      for (uint64_t topic = 1; topic <= 100; ++topic) fall_back(ledger, topic);
    });
  }
  threads.clear();
  const Account account = ledger.account();
  EXPECT_EQ(account.costs.size(), 5);
  EXPECT_EQ(account.count(Outcome::Fallback), 400);
  EXPECT_EQ(account.time(), 400ms);
  EXPECT_EQ(read().size(), 1);
}

TEST_F(Counters, OnlyTheFilesOfEndedProcessesMakeRoom) {
  CounterFile running(Folder::create(folder));
  running.write({{"Running"}});
  for (size_t i = 0; i < kMostCounterFiles + 5; ++i)
    CounterFile(Folder::create(folder)).write({{"Ended"}});
  EXPECT_EQ(files().size(), kMostCounterFiles + 1);
  write_file(folder / "mine.v1.counters", "mine");
  EXPECT_EQ(remove_counters(Folder::create(folder)), kMostCounterFiles);
  ASSERT_EQ(read().size(), 1);
  EXPECT_TRUE(read()[0].is_running);
  EXPECT_EQ(read()[0].accounts[0].model, "Running");
  EXPECT_EQ(files().size(), 2);
}

TEST_F(Counters, ADamagedFileIsLeftOut) {
  CounterFile(Folder::create(folder)).write({{"Net.forward", {}, {}, {{.cause = "it reads"}}}});
  ASSERT_EQ(read().size(), 1);
  const std::string sound = read_file(files()[0]);
  for (size_t i = 0; i < sound.size(); ++i) {
    std::string changed = sound;
    changed[i] ^= 1;
    for (const std::string& bytes : {changed, sound.substr(0, i)}) {
      write_file(files()[0], bytes);
      EXPECT_TRUE(read().empty()) << i;
    }
  }
}

TEST_F(Counters, AForkedChildHasAFileOfItsOwn) {
  Ledger ledger("Net.forward", folder, 4);
  fall_back(ledger, 1);
  const pid_t child = fork();
  if (child == 0) {
    fall_back(ledger, 1);
    _exit(0);
  }
  waitpid(child, nullptr, 0);
  const auto all = read();
  ASSERT_EQ(all.size(), 2);
  for (const ProcessCounters& one : all) {
    const bool is_childs = std::cmp_equal(one.process, child);
    EXPECT_EQ(one.is_running, !is_childs);
    EXPECT_EQ(one.accounts[0].count(Outcome::Fallback), is_childs ? 2 : 1);
  }
}

TEST_F(Counters, AnUnusableFolderIsNoError) {
  write_file(folder, "a file");
  Ledger ledger("Net.forward", folder, 4);
  EXPECT_EQ(warnings_of([&] { fall_back(ledger, 1); }), "");
  EXPECT_EQ(ledger.account().count(Outcome::Fallback), 1);
}

}  // namespace
}  // namespace polytrace::store::testing
