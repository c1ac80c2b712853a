#include "runtime/report.h"

#include <algorithm>
#include <sstream>

#include "graph/hasher.h"
#include "runtime/cache.h"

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
  if (const auto rewrites = entry.rewrites(); !rewrites.empty()) {
    out << "    rewrites: " << c10::Join(", ", rewrites) << "\n";
  }
}

}  // namespace

bool Report::count_fallback(const trace::Refusal& refusal) {
  ++stats.fallbacks;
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

std::string Report::explain(const std::string& model,
                            std::span<const std::shared_ptr<CachedSpecialization>> entries) const {
  std::ostringstream out;
  out << model << ": " << counted(stats.replays, "replay") << ", "
      << counted(stats.confirmations, "confirmation") << ", "
      << counted(stats.recordings, "recording") << ", " << counted(stats.fallbacks, "fallback")
      << "\n";
  for (const auto& entry : entries) explain_entry(out, *entry);
  for (const Fallback& fallback : fallbacks_) {
    out << "  " << counted(fallback.count, "fallback") << " because " << fallback.refusal.text()
        << "\n";
  }
  return out.str();
}

}  // namespace polytrace::runtime
