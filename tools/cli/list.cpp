// ls: each entry, with what sets it apart from its model's others.
#include <algorithm>
#include <iostream>
#include <map>
#include <tuple>

#include "describe.h"
#include "graph/hasher.h"
#include "text.h"
#include "verbs.h"

namespace polytrace::cli {
namespace {

struct Trait {
  // In the order in which they are shown.
  enum class Kind : uint8_t { Type, Divisibility, Guard, Length };

  Kind kind;
  std::string text;

  bool is_guard() const { return kind == Kind::Divisibility || kind == Kind::Guard; }
};

std::vector<Trait> traits_of(const Stored& entry) {
  using Kind = Trait::Kind;
  const graph::Specialization& known = entry.specialization;
  std::vector<Trait> traits{
      {Kind::Type, "PyTorch " + known.torch_version},
      {Kind::Length, counted(entry.operation_count, "operation", "operations")}};
  for (size_t i = 0; i < known.input_names.size(); ++i)
    traits.push_back({Kind::Type, known.input_names[i] + ": " + type_text(known.graph->inputs[i])});
  const auto symbols = symbol_names(known);
  for (const guards::Guard& guard : known.guards) {
    std::string text = to_string(guard.condition, symbols);
    const Kind kind = text.find(" % ") == std::string::npos ? Kind::Guard : Kind::Divisibility;
    traits.push_back({kind, std::move(text)});
  }
  return traits;
}

// How many of some entries have each trait.
struct Census {
  size_t entries = 0;
  std::unordered_map<std::string, size_t> holders;

  void add(const std::vector<Trait>& traits) {
    ++entries;
    for (const Trait& trait : traits) ++holders[trait.text];
  }
  size_t count(const Trait& trait) const {
    const auto found = holders.find(trait.text);
    return found == holders.end() ? 0 : found->second;
  }
};

// The rarest traits first. Guards that all have are shown only where there is nothing else.
std::string brief(std::vector<Trait> traits, const Census& census) {
  constexpr size_t kWidth = 60;
  const auto is_common = [&](const Trait& trait) { return census.count(trait) >= census.entries; };
  const bool is_plain = std::ranges::all_of(traits, is_common);
  std::erase_if(traits,
                [&](const Trait& one) { return is_plain ? !one.is_guard() : is_common(one); });
  if (traits.empty()) return "no guards";
  std::ranges::stable_sort(
      traits, {}, [&](const Trait& one) { return std::pair(census.count(one), one.kind); });
  std::string text = traits[0].text;
  size_t shown = 1;
  for (; shown < traits.size() && text.size() + traits[shown].text.size() + 2 <= kWidth; ++shown)
    text += ", " + traits[shown].text;
  if (text.size() > kWidth) text = text.substr(0, text.rfind(' ', kWidth - 4)) + " ...";
  return shown < traits.size() ? text + " (+" + std::to_string(traits.size() - shown) + ")" : text;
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
  std::unordered_map<std::string, Census> models;
  std::vector<std::vector<Trait>> traits;
  traits.reserve(entries.size());
  for (const Stored& entry : entries)
    models[entry.specialization.model].add(traits.emplace_back(traits_of(entry)));
  std::map<std::pair<std::string, std::string>, std::string> first_with_summary;
  std::vector<std::vector<std::string>> rows{
      {"ID", "MODEL", "GRAPH", "SIZE", "LAST USE", "SET APART BY"}};
  for (const std::vector<size_t>& group : by_graph(entries)) {
    const Stored& first = entries[group[0]];
    const std::string& model = first.specialization.model;
    std::string summary = brief(traits[group[0]], models[model]);
    const auto [twin, is_new] = first_with_summary.try_emplace({model, summary}, first.id_text());
    if (!is_new)
      summary = "see diff " + twin->second.substr(0, 8) + " " + first.id_text().substr(0, 8);
    rows.push_back({first.id_text(), model,
                    graph::to_hex(graph_name(first.specialization)).substr(0, 8),
                    size_text(first.file.size), age_text(first.file.last_use), summary});
    Census above;
    above.add(traits[group[0]]);
    for (const size_t i : std::span(group).subspan(1)) {
      rows.push_back({entries[i].id_text(), "", "", size_text(entries[i].file.size),
                      age_text(entries[i].file.last_use), "or " + brief(traits[i], above)});
    }
  }
  print_table(rows, true);
}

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

}  // namespace polytrace::cli
