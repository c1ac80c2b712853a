// The account of a running model. Safe from many threads.
//
// A model's first call puts it into the process's counter file. From then on a thread of its own
// brings that up to date, so that no later call touches the disk. No problem there fails a call.
#pragma once

#include <atomic>
#include <filesystem>
#include <mutex>
#include <optional>

#include "store/account.h"

namespace polytrace::store {

class Ledger {
 public:
  // Where time can be charged: a cost's place in the account, or this for replays.
  using Line = int;
  static constexpr Line kReplayed = -1;

  // Costs with one `narrow` share a line. Past `narrow_lines`, those with one `broad` do.
  struct Topic {
    uint64_t narrow;
    uint64_t broad;
  };
  struct Posting {
    Line line;
    int64_t earlier_calls;
  };

  // Without a folder it stays in memory.
  Ledger(std::string model, std::optional<std::filesystem::path> folder, size_t narrow_lines);
  ~Ledger();
  Ledger(const Ledger&) = delete;
  Ledger& operator=(const Ledger&) = delete;

  void count(Outcome outcome);
  Posting post(Topic topic, Cost cost);
  void charge(Line line, std::chrono::nanoseconds time) noexcept;
  Account account() const;

 private:
  const std::optional<std::filesystem::path> folder_;
  const size_t narrow_lines_;
  std::atomic<uint64_t> enrolled_in_ = 0;  // which generation of forks
  mutable std::mutex mutex_;
  Account account_;
  std::vector<uint64_t> topics_;  // one for each cost
};

}  // namespace polytrace::store
