// Where a model's calls and time went, and the summary that `explain` and `polytrace why` print.
#pragma once

#include <array>
#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace polytrace::store {

// The numbers are stored in counter files.
enum class Outcome : uint8_t { Replay, Confirmation, Recording, Fallback, Partial };

// One cause of time that was not replayed.
struct Cost {
  Outcome outcome = Outcome::Fallback;  // which stands for partial calls too
  std::string cause;
  std::string trail;  // how the model came to the line that `cause` names
  std::string remedy;
  bool varies = false;  // `cause` is the latest of several
  int64_t calls = 0;    // of the model itself, and not of its regions
  std::chrono::nanoseconds time{};
};

struct Account {
  std::string model;
  std::array<int64_t, 5> calls{};  // by outcome
  std::chrono::nanoseconds replayed{};
  std::vector<Cost> costs;

  int64_t count(Outcome outcome) const { return calls[static_cast<size_t>(outcome)]; }
  std::chrono::nanoseconds time() const;
  double share_of(std::chrono::nanoseconds part) const;
  // The largest first.
  std::vector<Cost> ranked_costs() const;
};

// Lines without their ends. Unless `full`, only the largest costs are named.
std::vector<std::string> summarize(const Account& account, bool full);

// "1 replay", "2 replays"
std::string counted(int64_t count, const std::string& noun);

}  // namespace polytrace::store
