#include "runtime/schedule.h"

#include <algorithm>

namespace polytrace::runtime {
namespace {

void remember(std::unordered_set<uint64_t>& calls, uint64_t exact) {
  if (calls.size() >= limits::kLongestGap) calls.clear();
  if (exact != 0) calls.insert(exact);
}

}  // namespace

void Schedule::History::back_off() {
  if (wait > 0) return;  // an early watch leaves the gap as it is
  gap = std::clamp(2 * gap, 1, limits::kLongestGap);
  wait = gap;
  woken = false;
}

Schedule::History& Schedule::history_of(uint64_t family) {
  auto history = histories_.find(family);
  if (!history) {
    Discarded discarded;
    history = std::make_shared<History>();
    histories_.put(family, history, discarded);
  }
  return *history;
}

bool Schedule::is_waiting(uint64_t family) {
  const std::scoped_lock lock(mutex_);
  const auto history = histories_.find(family);
  return history && history->wait > 0;
}

bool Schedule::was_refused(uint64_t family) {
  const std::scoped_lock lock(mutex_);
  const auto history = histories_.find(family);
  return history && history->refusals > 0;
}

std::optional<trace::Refusal> Schedule::skip(uint64_t family, uint64_t exact, bool edited) {
  const std::scoped_lock lock(mutex_);
  History& history = history_of(family);
  if (history.wait == 0) return std::nullopt;
  // A call that comes again and was never tried is the sign that things have settled.
  const bool repeats = history.skipped.contains(exact) && !history.watched.contains(exact);
  const bool was_refused = history.refusal.reason != trace::Reason::NeverReplayed;
  if (repeats && !was_refused) return std::nullopt;
  if ((repeats || edited) && was_refused && !history.woken) {
    history.woken = true;
    return std::nullopt;
  }
  remember(history.skipped, exact);
  --history.wait;
  return history.refusal;
}

void Schedule::refused(uint64_t family, uint64_t exact, const trace::Refusal& refusal) {
  const std::scoped_lock lock(mutex_);
  History& history = history_of(family);
  history.refusal = refusal;
  remember(history.watched, exact);
  if (++history.refusals >= limits::kWatchesBeforeBackoff) history.back_off();
}

void Schedule::bound(uint64_t family, bool is_discovery, const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  History& history = history_of(family);
  if (history.refusals > 0) history = {};
  const int cost = is_discovery ? limits::kCostOfDiscovery : 1;
  history.fruitless = std::min(history.fruitless + cost, limits::kFruitlessBudget);
  if (history.fruitless < limits::kFruitlessBudget) return;
  history.refusal = {trace::Reason::NeverReplayed, "the last time because " + cause, {}};
  history.back_off();
}

void Schedule::replayed(uint64_t family) {
  const std::scoped_lock lock(mutex_);
  const auto history = histories_.find(family);
  if (history && history->refusals == 0 && history->fruitless > 0) *history = {};
}

}  // namespace polytrace::runtime
