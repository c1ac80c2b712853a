#include "runtime/report.h"

#include <algorithm>
#include <sstream>

#include "graph/hasher.h"
#include "ir/print.h"
#include "log/log.h"

namespace polytrace::runtime {
namespace {

constexpr size_t kShortId = 8;

std::string counted(int64_t count, std::string_view noun) {
  return c10::str(count, " ", noun, count == 1 ? "" : "s");
}

void explain_entry(std::ostream& out, const CachedSpecialization& entry) {
  const graph::Specialization& known = entry.specialization;
  out << "  specialization " << graph::to_hex(entry.id).substr(0, kShortId) << " of graph "
      << graph::to_hex(known.graph_hash).substr(0, kShortId) << " ("
      << counted(std::ssize(known.graph->operations), "operation")
      << "): " << counted(entry.replays, "replay") << ", "
      << counted(entry.confirmations, "confirmation") << "\n    recorded at "
      << describe_sizes(known, known.example_sizes) << "\n    because " << entry.origin << "\n";
  if (entry.contradicted) out << "    contradicted: it serves only the sizes it is confirmed at\n";
  const std::vector<std::string> names = symbol_names(known);
  for (const guards::Guard& guard : known.guards) {
    out << "    guard " << guards::to_string(guard, names) << "\n";
  }
}

void explain_plan(std::ostream& out, const replay::Executable& executable, bool whole) {
  if (!executable.rewrites.empty())
    out << "    rewrites: " << c10::Join(", ", executable.rewrites) << "\n";
  if (whole)
    out << "    plan of its latest call:\n" << to_text(executable.plan.program(), "      ");
}

}  // namespace

void Report::replayed(CachedSpecialization& entry) {
  if (log::debugging()) log::debug(name + ": replayed");
  ++entry.replays;
  const std::scoped_lock lock(mutex_);
  ++stats_.replays;
}

void Report::watched(const CacheUpdate& update, const std::string& cause) {
  log::debug(c10::str(name, update.recorded ? ": recorded" : ": confirmed", " because ", cause));
  if (!update.recorded) ++update.entry->confirmations;
  const std::scoped_lock lock(mutex_);
  ++(update.recorded ? stats_.recordings : stats_.confirmations);
  stats_.disk_hits += static_cast<int>(update.from_disk);
}

void Report::fell_back(trace::Refusal refusal) {
  if (refusal.source.empty()) refusal.source = source_;
  const bool first = count_fallback(refusal);
  const bool has_own_error = refusal.reason == trace::Reason::ModelRaised;
  if (strict_ && !has_own_error)
    throw FallbackError(name + " cannot be replayed because " + refusal.text());
  if (first && !has_own_error) {
    log::warn(name + " runs eagerly because " + refusal.text());
  } else if (log::debugging()) {
    log::debug(name + ": ran eagerly because " + refusal.text());
  }
}

bool Report::count_fallback(const trace::Refusal& refusal) {
  const std::scoped_lock lock(mutex_);
  ++stats_.fallbacks;
  // Past the limit, further lines count under an earlier fallback with their reason.
  const bool full = fallbacks_.size() >= limits::kFallbackKinds;
  const auto same = std::ranges::find_if(fallbacks_, [&](const Fallback& known) {
    return known.refusal.reason == refusal.reason &&
           (full || known.refusal.source == refusal.source);
  });
  if (same != fallbacks_.end()) {
    ++same->count;
    return false;
  }
  fallbacks_.push_back({refusal, 1});
  return true;
}

Stats Report::stats(const Cache& cache) const {
  const int64_t graphs = std::ssize(cache.graph_hashes());
  const std::scoped_lock lock(mutex_);
  Stats stats = stats_;
  stats.graphs = graphs;
  return stats;
}

std::string Report::explain(const Cache& cache, replay::Executor& executor, bool plans) const {
  const Stats stats = this->stats(cache);
  std::ostringstream out;
  out << name << ": " << counted(stats.replays, "replay") << ", "
      << counted(stats.confirmations, "confirmation") << ", "
      << counted(stats.recordings, "recording") << ", " << counted(stats.fallbacks, "fallback")
      << "\n";
  for (const auto& entry : cache.entries()) {
    explain_entry(out, *entry);
    const auto binding = cache.latest_binding(*entry);
    if (!binding) continue;
    if (const auto executable =
            plans ? binding->executable(executor) : binding->executable_if_made())
      explain_plan(out, *executable, plans);
  }
  const std::scoped_lock lock(mutex_);
  for (const Fallback& fallback : fallbacks_) {
    out << "  " << counted(fallback.count, "fallback") << " because " << fallback.refusal.text()
        << "\n";
  }
  return out.str() + executor.explain();
}

}  // namespace polytrace::runtime
