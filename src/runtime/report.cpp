#include "runtime/report.h"

#include <utility>

#include "graph/hasher.h"
#include "log/log.h"
#include "runtime/remedy.h"

namespace polytrace::runtime {
namespace {

thread_local Report::Stopwatch* running_stopwatch = nullptr;

store::Ledger::Topic topic_of(store::Outcome outcome, uint64_t reason,
                              std::string_view particular) {
  const uint64_t broad = reason << 8 | static_cast<uint64_t>(outcome);
  return {graph::hash_bytes(particular) + broad, broad};
}

// On one line, for the log and for an error.
std::string advice_on(const trace::Refusal& refusal) {
  const std::string_view remedy = remedy_for(refusal.reason);
  return c10::str(refusal.text(), refusal.trail.empty() ? "" : ", ", refusal.trail, ".",
                  remedy.empty() ? "" : " ", remedy);
}

}  // namespace

Report::Stopwatch::Stopwatch(const Report& report)
    : ledger_(report.ledger_),
      outer_(std::exchange(running_stopwatch, this)),
      line_(report.latest_line_) {}

Report::Stopwatch::~Stopwatch() {
  running_stopwatch = outer_;
  const Clock::duration charged = line_ == kNoLine ? inside_ : Clock::now() - start_;
  if (outer_ != nullptr) outer_->inside_ += charged;
  if (line_ != kNoLine) ledger_.charge(line_, charged - inside_);
}

void Report::replayed(CachedSpecialization* entry) {
  if (log::debugging()) log::debug(name + ": replayed");
  if (entry != nullptr) ++entry->replays;
  conclude(store::Outcome::Replay, store::Ledger::kReplayed, std::nullopt);
}

void Report::watched(const CacheUpdate& update, const std::string& cause) {
  log::debug(c10::str(name, update.recorded ? ": recorded" : ": confirmed", " because ", cause));
  if (update.entry && !update.recorded) ++update.entry->confirmations;
  disk_hits_ += static_cast<int>(update.from_disk);
  const auto outcome = update.recorded ? store::Outcome::Recording : store::Outcome::Confirmation;
  // Each of those names another guard, and together they are one cost.
  const std::string_view particular = update.new_guards ? std::string_view() : cause;
  const auto posting = ledger_.post(topic_of(outcome, 0, particular),
                                    {.outcome = outcome,
                                     .cause = cause,
                                     .remedy = std::string(kRemedyForConfirmations),
                                     .calls = role_ == Role::Region ? 0 : 1});
  conclude(outcome, posting.line, std::nullopt);
}

void Report::fell_back(trace::Refusal refusal, Regions regions) {
  // The model's first line does not tell one such cause from another. A model that is never
  // replayed has one cause, though its detail changes with each try.
  const bool goes_by_detail =
      refusal.source.empty() && refusal.reason != trace::Reason::NeverReplayed;
  const std::string particular = goes_by_detail ? refusal.detail : refusal.source;
  if (refusal.source.empty()) refusal.source = source_;
  const bool is_whole = role_ != Role::Region;
  store::Ledger::Posting posting{kNoLine, 0};
  if (is_whole || refusal.reason != trace::Reason::TooSmall) {
    posting = ledger_.post(
        topic_of(store::Outcome::Fallback, static_cast<uint64_t>(refusal.reason), particular),
        {.cause = refusal.text(),
         .trail = refusal.trail,
         .remedy = std::string(remedy_for(refusal.reason)),
         .calls = is_whole ? 1 : 0});
  }
  conclude(regions == Regions::Served ? store::Outcome::Partial : store::Outcome::Fallback,
           posting.line, refusal);
  const bool has_own_error = refusal.reason == trace::Reason::ModelRaised;
  if (is_strict() && !has_own_error)
    throw FallbackError(name + " cannot be replayed because " + advice_on(refusal));
  if (is_whole && posting.earlier_calls == 0 && !has_own_error && regions != Regions::Served) {
    log::warn(name + " runs eagerly because " + advice_on(refusal) +
              (regions == Regions::None ? "" : " Its submodules are replayed where they can be."));
  } else if (log::debugging()) {
    log::debug(name + ": ran eagerly because " + refusal.text());
  }
}

void Report::conclude(store::Outcome outcome, store::Ledger::Line line,
                      std::optional<trace::Refusal> refusal) {
  if (role_ != Role::Region) ledger_.count(outcome);
  latest_line_ = line;
  if (running_stopwatch != nullptr) running_stopwatch->line_ = line;
  const std::scoped_lock lock(mutex_);
  latest_refusal_ = std::move(refusal);
}

std::optional<trace::Refusal> Report::latest_refusal() const {
  const std::scoped_lock lock(mutex_);
  return latest_refusal_;
}

Stats Report::stats(const Cache& cache) const {
  const store::Account account = ledger_.account();
  return {.replays = account.count(store::Outcome::Replay),
          .confirmations = account.count(store::Outcome::Confirmation),
          .recordings = account.count(store::Outcome::Recording),
          .fallbacks = account.count(store::Outcome::Fallback),
          .graphs = std::ssize(cache.graph_hashes()),
          .disk_hits = disk_hits_};
}

std::string Report::summary(bool full) const {
  const store::Account account = ledger_.account();
  if (account.calls == store::Account().calls)
    return name + " is wrapped, but was never called on its own\n";
  return c10::Join("\n", summarize(account, full)) + "\n";
}

}  // namespace polytrace::runtime
