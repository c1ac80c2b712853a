// ls, show, stats and dir.
#include <algorithm>
#include <functional>
#include <iostream>
#include <map>
#include <set>
#include <tuple>

#include "describe.h"
#include "graph/hasher.h"
#include "store/settings.h"
#include "text.h"
#include "verbs.h"

namespace polytrace::cli {
namespace {

// The guards that tell a model's entries apart come first, and of those the tests of divisibility.
std::string brief_guards(const std::vector<std::string>& conditions,
                         const std::function<bool(const std::string&)>& is_common) {
  constexpr size_t kWidth = 60;
  std::vector<std::string> ranked = conditions;
  std::ranges::stable_sort(ranked, {}, [&](const std::string& condition) {
    return std::pair(is_common(condition), condition.find(" % ") == std::string::npos);
  });
  if (ranked.empty()) return "none";
  std::string text = ranked[0];
  size_t shown = 1;
  for (; shown < ranked.size() && text.size() + ranked[shown].size() + 2 <= kWidth; ++shown) {
    text += ", " + ranked[shown];
  }
  if (text.size() > kWidth) text = text.substr(0, text.rfind(' ', kWidth - 4)) + " ...";
  return shown < ranked.size() ? text + " (+" + std::to_string(ranked.size() - shown) + ")" : text;
}

// The places of the entries that are alternatives of each other, in the order of the first of each.
std::vector<std::vector<size_t>> by_graph(const std::vector<Stored>& entries) {
  std::map<std::tuple<uint64_t, std::string_view, std::string_view>, size_t> numbers;
  std::vector<std::vector<size_t>> groups;
  for (size_t i = 0; i < entries.size(); ++i) {
    const graph::Specialization& known = entries[i].specialization;
    const auto [number, is_new] =
        numbers.try_emplace({graph_name(known), known.model, known.torch_version}, groups.size());
    (is_new ? groups.emplace_back() : groups[number->second]).push_back(i);
  }
  return groups;
}

void print_rows(const std::vector<Stored>& entries) {
  struct Tally {
    size_t entries = 0;
    std::unordered_map<std::string, size_t> conditions;
  };
  std::unordered_map<std::string, Tally> models;
  std::vector<std::vector<std::string>> conditions;
  for (const Stored& entry : entries) {
    Tally& tally = models[entry.specialization.model];
    ++tally.entries;
    const auto symbols = symbol_names(entry.specialization);
    auto& own = conditions.emplace_back();
    for (const guards::Guard& guard : entry.specialization.guards) {
      ++tally.conditions[own.emplace_back(to_string(guard.condition, symbols))];
    }
  }
  std::vector<std::vector<std::string>> rows{
      {"ID", "MODEL", "GRAPH", "SIZE", "LAST USE", "GUARDS"}};
  for (const std::vector<size_t>& group : by_graph(entries)) {
    const graph::Specialization& first = entries[group[0]].specialization;
    const Tally& tally = models[first.model];
    const auto is_common = [&](const std::string& condition) {
      return tally.conditions.at(condition) >= tally.entries;
    };
    const auto is_above = [&](const std::string& condition) {
      return std::ranges::count(conditions[group[0]], condition) > 0;
    };
    for (const size_t i : group) {
      const bool leads = i == group[0];
      rows.push_back({entries[i].id_text(), leads ? first.model : "",
                      leads ? graph::to_hex(graph_name(first)).substr(0, 8) : "",
                      size_text(entries[i].file.size), age_text(entries[i].file.last_use),
                      leads ? brief_guards(conditions[i], is_common)
                            : "or " + brief_guards(conditions[i], is_above)});
    }
  }
  print_table(rows, true);
}

void print_heading(const std::string& title) { std::cout << '\n' << styled(kBold, title) << '\n'; }

}  // namespace

void list(const Catalog& catalog, const std::optional<std::string>& model, Output output) {
  const std::vector<Stored> entries = catalog.heads(model);
  if (output == Output::Json) {
    Json all = Json::array();
    for (const Stored& entry : entries) all.push_back(head_json(entry));
    return print_json(std::move(all));
  }
  if (!entries.empty()) return print_rows(entries);
  std::cout << "No entries in " << printable(catalog.path().native()) << '\n';
}

void show(const Catalog& catalog, const std::string& id, Output output) {
  const Stored entry = catalog.load(id);
  const graph::Specialization& known = entry.specialization;
  std::vector<std::string> lines = GraphText(known).lines();
  if (output == Output::Json) {
    Json all = head_json(entry);
    all["weight_count"] = known.graph->weights.size();
    all["result"] = lines.back();
    lines.pop_back();
    all["operations"] = lines;
    return print_json(std::move(all));
  }
  print_table({{"Entry", entry.id_text()},
               {"Model", known.model},
               {"Graph", graph::to_hex(graph_name(known))},
               {"PyTorch", known.torch_version},
               {"Recorded at", describe_sizes(known, known.example_sizes)},
               {"Size", size_text(entry.file.size)},
               {"Last use", iso_time(entry.file.last_use)}},
              false);

  print_heading(counted(known.guards.size(), "guard", "guards"));
  const auto symbols = symbol_names(known);
  std::vector<std::vector<std::string>> rows;
  rows.reserve(known.guards.size());
  for (const guards::Guard& guard : known.guards) {
    rows.push_back({"", to_string(guard.condition, symbols), guard.source});
  }
  print_table(rows, false);

  print_heading(counted(known.input_names.size(), "input", "inputs"));
  rows.clear();
  for (size_t input = 0; input < known.input_names.size(); ++input) {
    rows.push_back({"", known.input_names[input], type_text(known.graph->inputs[input])});
  }
  print_table(rows, false);

  print_heading(counted(entry.operation_count, "operation", "operations") + " over " +
                counted(known.graph->weights.size(), "weight", "weights"));
  for (const std::string& line : lines) std::cout << "  " << printable(line) << '\n';
}

void stats(const Catalog& catalog, Output output) {
  struct Total {
    size_t entries = 0;
    uint64_t size = 0;
    std::set<uint64_t> graphs;
  };
  const Contents contents = catalog.read(store::Folder::Part::Head);
  Total all;
  std::map<std::string, Total> models;
  for (const Stored& entry : contents.entries) {
    for (Total* total : {&all, &models[entry.specialization.model]}) {
      ++total->entries;
      total->size += entry.file.size;
      total->graphs.insert(graph_name(entry.specialization));
    }
  }
  for (const Unusable& unusable : contents.unusable) all.size += unusable.file.size;
  const uint64_t limit = store::size_limit();

  Json by_model = Json::array();
  std::vector<std::vector<std::string>> rows{{"MODEL", "ENTRIES", "GRAPHS", "SIZE"}};
  for (const auto& [model, total] : models) {
    by_model.push_back({{"model", model},
                        {"entries", total.entries},
                        {"graphs", total.graphs.size()},
                        {"size", total.size}});
    rows.push_back({model, std::to_string(total.entries), std::to_string(total.graphs.size()),
                    size_text(total.size)});
  }
  if (output == Output::Json) {
    return print_json({{"folder", catalog.path().native()},
                       {"entries", all.entries},
                       {"graphs", all.graphs.size()},
                       {"unreadable", contents.unusable.size()},
                       {"size", all.size},
                       {"size_limit", limit},
                       {"models", std::move(by_model)}});
  }
  print_table({{"Folder", catalog.path()},
               {"Entries", std::to_string(all.entries)},
               {"Graphs", std::to_string(all.graphs.size())},
               {"Unreadable", std::to_string(contents.unusable.size())},
               {"Size", size_text(all.size) + " of " + size_text(limit)}},
              false);
  if (models.empty()) return;
  std::cout << '\n';
  print_table(rows, true);
}

void print_folder(const std::filesystem::path& folder, Output output) {
  if (output == Output::Json) return print_json({{"folder", folder.native()}});
  std::cout << folder.native() << '\n';  // Unescaped, for `cd "$(polytrace dir)"`.
}

}  // namespace polytrace::cli
