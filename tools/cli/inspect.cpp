// show, stats and dir.
#include <iostream>
#include <map>
#include <set>

#include "describe.h"
#include "graph/hasher.h"
#include "store/settings.h"
#include "text.h"
#include "verbs.h"

namespace polytrace::cli {
namespace {

void print_heading(const std::string& title) { std::cout << '\n' << styled(kBold, title) << '\n'; }

}  // namespace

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
