#include "runtime/schedule.h"

#include <algorithm>

namespace polytrace::runtime {
namespace {

// Returns whether it is new.
bool remember(std::unordered_set<uint64_t>& calls, uint64_t call) {
  if (calls.size() >= limits::kLongestGap) calls.clear();
  return call == 0 || calls.insert(call).second;
}

}  // namespace

void Schedule::Backoff::start() {
  if (wait > 0) return;  // an early watch leaves the gap as it is
  gap = std::clamp(2 * gap, 1, limits::kLongestGap);
  wait = gap;
  extension = 0;
  woken = false;
}

void Schedule::Backoff::pay_off() {
  if (refusals == 0 && fruitless > 0) *this = {};
}

Schedule::History& Schedule::history_of(const Keys& keys) {
  auto history = histories_.find(keys.family);
  if (!history) {
    Discarded discarded;
    history = std::make_shared<History>();
    histories_.put(keys.family, history, discarded);
  }
  return *history;
}

bool Schedule::is_waiting(const Keys& keys) {
  const std::scoped_lock lock(mutex_);
  return history_of(keys).backoff.wait > 0;
}

bool Schedule::was_refused(const Keys& keys) {
  const std::scoped_lock lock(mutex_);
  return history_of(keys).backoff.refusals > 0;
}

std::optional<trace::Refusal> Schedule::skip(const Keys& keys, bool edited) {
  const std::scoped_lock lock(mutex_);
  Backoff& backoff = history_of(keys).backoff;
  if (backoff.wait == 0) return std::nullopt;
  // A call that comes again and was never tried is the sign that things have settled.
  const bool repeats =
      backoff.skipped.contains(keys.exact) && !backoff.watched.contains(keys.exact);
  const bool was_refused = backoff.refusal.reason != trace::Reason::NeverReplayed;
  if (repeats && !was_refused) return std::nullopt;
  if (((repeats && backoff.extension == 0) || edited) && was_refused && !backoff.woken) {
    backoff.woken = true;
    return std::nullopt;
  }
  remember(backoff.skipped, keys.exact);
  --backoff.wait;
  return backoff.refusal;
}

void Schedule::skipped(const Keys& keys, Regions regions) {
  if (regions == Regions::None) return;
  const std::scoped_lock lock(mutex_);
  Backoff& backoff = history_of(keys).backoff;
  if (backoff.gap > 0 && backoff.gap + ++backoff.extension <= limits::kLongestGap) ++backoff.wait;
}

bool Schedule::is_one_off(const Keys& keys) {
  const std::scoped_lock lock(mutex_);
  History& history = history_of(keys);
  return history.calls_without_replay >= limits::kCallsWithoutReplay &&
         remember(history.one_offs, keys.exact);
}

bool Schedule::excuse_setup(const Keys& keys) {
  const std::scoped_lock lock(mutex_);
  History& history = history_of(keys);
  return history.backoff.refusals == 0 && remember(history.setups, keys.call);
}

bool Schedule::excuse_answers(const Keys& keys, std::string answers, bool has_missed) {
  const std::scoped_lock lock(mutex_);
  History& history = history_of(keys);
  if (has_missed) history.new_answers = std::min(history.new_answers + 1, limits::kNewAnswers);
  if (answers.empty() || answers == history.answers) history.new_answers = 0;
  history.answers = std::move(answers);
  return history.new_answers < limits::kNewAnswers;
}

void Schedule::refused(const Keys& keys, const trace::Refusal& refusal, int patience) {
  const std::scoped_lock lock(mutex_);
  Backoff& backoff = history_of(keys).backoff;
  if (patience > 1 && backoff.refusal.source != refusal.source)
    patience = limits::kWatchesBeforeBackoff;
  backoff.refusal = refusal;
  remember(backoff.watched, keys.exact);
  if (++backoff.refusals >= patience) backoff.start();
}

void Schedule::bound(const Keys& keys, bool is_discovery, const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  History& history = history_of(keys);
  history.calls_without_replay =
      std::min(history.calls_without_replay + 1, limits::kCallsWithoutReplay);
  Backoff& backoff = history.backoff;
  if (backoff.refusals > 0) backoff = {};
  const int cost = is_discovery ? limits::kCostOfDiscovery : 1;
  backoff.fruitless = std::min(backoff.fruitless + cost, limits::kFruitlessBudget);
  if (backoff.fruitless < limits::kFruitlessBudget) return;
  backoff.refusal = {trace::Reason::NeverReplayed, "the last time because " + cause, {}};
  backoff.start();
}

void Schedule::leave_to_regions(const Keys& keys) {
  const std::scoped_lock lock(mutex_);
  History& history = history_of(keys);
  if (history.calls_without_replay < 2) return;
  history.backoff.fruitless = limits::kFruitlessBudget;
  history.backoff.refusal = {
      trace::Reason::NeverReplayed, "its loop has another length each time", {}};
  history.backoff.start();
}

void Schedule::paid_off(const Keys& keys) {
  const std::scoped_lock lock(mutex_);
  history_of(keys).backoff.pay_off();
}

void Schedule::replayed(const Keys& keys) {
  const std::scoped_lock lock(mutex_);
  History& history = history_of(keys);
  history.backoff.pay_off();
  history.calls_without_replay = history.new_answers = 0;
  history.setups.erase(keys.call);
}

}  // namespace polytrace::runtime
