#include "runtime/explain.h"

#include <algorithm>
#include <sstream>

#include "graph/hasher.h"
#include "ir/print.h"
#include "store/account.h"

namespace polytrace::runtime {
namespace {

using store::counted;
using Entries = std::vector<std::shared_ptr<CachedSpecialization>>;

constexpr size_t kShortId = 8;
constexpr size_t kMostAlternatives = 4;  // that are shown, of one graph
constexpr size_t kBriefWidth = 100;

std::string short_hex(uint64_t hash) { return graph::to_hex(hash).substr(0, kShortId); }

// Those of each graph together. Both the groups and their members keep their order.
std::vector<Entries> by_graph(const Entries& entries) {
  std::vector<Entries> groups;
  for (const auto& entry : entries) {
    const auto group =
        std::ranges::find(groups, graph_name(entry->specialization),
                          [](const Entries& one) { return graph_name(one[0]->specialization); });
    (group != groups.end() ? *group : groups.emplace_back()).push_back(entry);
  }
  return groups;
}

std::vector<std::string> conditions_of(const graph::Specialization& known) {
  const std::vector<std::string> names = symbol_names(known);
  std::vector<std::string> conditions;
  conditions.reserve(known.guards.size());
  for (const guards::Guard& guard : known.guards) {
    conditions.push_back(to_string(guard.condition, names));
  }
  return conditions;
}

// A line with the first few guards of `some` that `others` lacks, or nothing.
std::string guards_beyond(std::string_view label, const graph::Specialization& some,
                          const graph::Specialization& others) {
  std::vector<std::string> beyond = conditions_of(some);
  const std::vector<std::string> shared = conditions_of(others);
  std::erase_if(beyond,
                [&](const std::string& one) { return std::ranges::count(shared, one) > 0; });
  if (beyond.empty()) return "";
  std::string line = c10::str("      ", label, " ", beyond[0]);
  size_t shown = 1;
  for (; shown < beyond.size() && line.size() + beyond[shown].size() < kBriefWidth; ++shown) {
    line += ", " + beyond[shown];
  }
  return line + (shown < beyond.size() ? c10::str(" (+", beyond.size() - shown, ")\n") : "\n");
}

void explain_alternative(std::ostream& out, const CachedSpecialization& entry,
                         const graph::Specialization& first) {
  const graph::Specialization& known = entry.specialization;
  out << "    alternative " << short_hex(entry.id) << " from "
      << describe_sizes(known, known.example_sizes)
      << (entry.contradicted ? ", contradicted\n" : "\n") << guards_beyond("with", known, first)
      << guards_beyond("without", first, known);
}

void explain_graph(std::ostream& out, Entries group) {
  std::ranges::sort(group, {}, &CachedSpecialization::serial);
  int64_t replays = 0;
  int64_t confirmations = 0;
  for (const auto& one : group) {
    replays += one->replays;
    confirmations += one->confirmations;
  }
  const CachedSpecialization& entry = *group[0];
  const graph::Specialization& known = entry.specialization;
  out << "  specialization " << short_hex(entry.id) << " of graph " << short_hex(graph_name(known))
      << " (" << counted(std::ssize(known.graph->operations), "operation")
      << "): " << counted(replays, "replay") << ", " << counted(confirmations, "confirmation")
      << "\n    recorded at " << describe_sizes(known, known.example_sizes) << "\n    because "
      << entry.origin << "\n";
  if (entry.contradicted) out << "    contradicted: it serves only the sizes it is confirmed at\n";
  const std::vector<std::string> names = symbol_names(known);
  for (const guards::Guard& guard : known.guards) {
    out << "    guard " << guards::to_string(guard, names) << "\n";
  }
  int64_t left_out = 0;
  for (size_t i = 1; i < group.size(); ++i) {
    if (i <= kMostAlternatives || group[i]->contradicted) {
      explain_alternative(out, *group[i], known);
    } else {
      ++left_out;
    }
  }
  if (left_out > 0) out << "    and " << counted(left_out, "more alternative") << "\n";
}

void explain_plan(std::ostream& out, const replay::Executable& executable, bool whole) {
  if (!executable.rewrites.empty())
    out << "    rewrites: " << c10::Join(", ", executable.rewrites) << "\n";
  if (whole)
    out << "    plan of its latest call:\n" << to_text(executable.plan->program(), "      ");
}

}  // namespace

std::string explain_graphs(const Cache& cache, Plans& plans, bool prints_plans) {
  std::ostringstream out;
  for (const Entries& group : by_graph(cache.entries())) {
    explain_graph(out, group);
    std::shared_ptr<Binding> binding;
    for (const auto& entry : group) binding = binding ? binding : cache.latest_binding(*entry);
    if (!binding) continue;
    if (const auto executable =
            prints_plans ? binding->executable(plans) : binding->executable_if_made())
      explain_plan(out, *executable, prints_plans);
  }
  return out.str();
}

}  // namespace polytrace::runtime
