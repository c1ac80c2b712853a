// What differs between two entries.
#include <algorithm>
#include <array>
#include <functional>
#include <iostream>
#include <unordered_set>

#include "alignment.h"
#include "describe.h"
#include "text.h"
#include "verbs.h"

namespace polytrace::cli {
namespace {

struct Change {
  bool added;  // It is only in the second entry, else only in the first.
  size_t index;
  std::string text;
  bool starts_group = false;
};

struct Section {
  const char* title;
  const char* key;
  std::vector<Change> changes;
};

std::vector<std::string> fact_lines(const graph::Specialization& known) {
  std::vector<std::string> lines{"model " + known.model, "PyTorch " + known.torch_version};
  for (size_t input = 0; input < known.input_names.size(); ++input) {
    lines.push_back("input " + known.input_names[input] + ": " +
                    type_text(known.graph->inputs[input]));
  }
  return lines;
}

std::vector<std::string> guard_lines(const graph::Specialization& known, bool with_source) {
  const auto symbols = symbol_names(known);
  std::vector<std::string> lines;
  lines.reserve(known.guards.size());
  for (const guards::Guard& guard : known.guards) {
    lines.push_back(with_source ? to_string(guard, symbols) : to_string(guard.condition, symbols));
  }
  return lines;
}

using Both = std::array<std::vector<std::string>, 2>;

// For lines whose order means nothing. `keys` are compared, and `lines` are shown.
std::vector<Change> set_changes(const Both& keys, const Both& lines) {
  std::vector<Change> changes;
  for (const int side : {0, 1}) {
    const std::unordered_set others(keys[1 - side].begin(), keys[1 - side].end());
    for (size_t i = 0; i < keys[side].size(); ++i) {
      if (!others.contains(keys[side][i])) changes.push_back({side == 1, i, lines[side][i]});
    }
  }
  return changes;
}

// One extra operation renumbers every later tensor, so lines are aligned without their numbers.
// This finds the aligned ones that nevertheless take different tensors.
class Wiring {
 public:
  Wiring(const graph::Graph& first, const graph::Graph& second) : first_(first), second_(second) {}

  // Call in order. The place after the last operation is the `return`.
  bool agrees(size_t in_first, size_t in_second) {
    if (in_first == first_.operations.size() || in_second == second_.operations.size()) {
      return same_tensors(first_.outputs, second_.outputs);
    }
    const graph::Operation& a = first_.operations[in_first];
    const graph::Operation& b = second_.operations[in_second];
    const bool same = same_tensors(a.operands, b.operands);
    each_pair(a.results, b.results, [&](int32_t x, int32_t y) {
      twins_[x] = y;
      paired_.insert(y);
    });
    return same;
  }

 private:
  using Operands = std::span<const graph::Operand>;

  static void each_pair(Operands a, Operands b,
                        const std::function<void(int32_t, int32_t)>& visit) {
    for (size_t i = 0; i < std::min(a.size(), b.size()); ++i) {
      if (a[i].kind == graph::Operand::Kind::Value) visit(a[i].index, b[i].index);
      each_pair(a[i].items, b[i].items, visit);
    }
  }

  // A tensor from a line that differs is explained by that line.
  bool same_tensors(Operands a, Operands b) const {
    bool same = true;
    each_pair(a, b, [&](int32_t x, int32_t y) {
      if (twins_.contains(x) && paired_.contains(y) && twins_.at(x) != y) same = false;
    });
    return same;
  }

  const graph::Graph& first_;
  const graph::Graph& second_;
  std::unordered_map<int32_t, int32_t> twins_;
  std::unordered_set<int32_t> paired_;
};

std::vector<Change> operation_changes(const graph::Specialization& a,
                                      const graph::Specialization& b) {
  const Both lines{GraphText(a).lines(), GraphText(b).lines()};
  Alignment alignment = align(GraphText(a, false).lines(), GraphText(b, false).lines());
  if (!alignment.shortest) {
    std::cerr << "polytrace: over " << kMaxEdits
              << " operations differ, so all from the first difference to the last are listed\n";
  }
  std::vector<Change> changes;
  std::array<size_t, 2> next{};
  const auto differ_until = [&](std::array<size_t, 2> end) {
    const size_t before = changes.size();
    for (const int side : {0, 1}) {
      for (size_t i = next[side]; i < end[side]; ++i) {
        changes.push_back({side == 1, i, lines[side][i], changes.size() == before});
      }
      next[side] = end[side] + 1;
    }
  };
  Wiring wiring(*a.graph, *b.graph);
  for (const auto& [x, y] : alignment.pairs) {
    if (wiring.agrees(x, y)) differ_until({static_cast<size_t>(x), static_cast<size_t>(y)});
  }
  differ_until({lines[0].size(), lines[1].size()});
  return changes;
}

Json section_json(const Section& section) {
  Json both{{"removed", Json::array()}, {"added", Json::array()}};
  for (const Change& change : section.changes) {
    both[change.added ? "added" : "removed"].push_back(
        {{"index", change.index}, {"text", change.text}});
  }
  return both;
}

void print_signed(bool added, const std::string& text) {
  std::cout << styled(added ? kGreen : kRed, (added ? "+ " : "- ") + printable(text)) << '\n';
}

}  // namespace

void diff(const Catalog& catalog, const std::string& first, const std::string& second,
          Output output) {
  const std::array entries{catalog.load(first), catalog.load(second)};
  const graph::Specialization& a = entries[0].specialization;
  const graph::Specialization& b = entries[1].specialization;
  const Both facts{fact_lines(a), fact_lines(b)};
  const std::array sections{Section{"Model and inputs", "signature", set_changes(facts, facts)},
                            Section{"Guards", "guards",
                                    set_changes({guard_lines(a, false), guard_lines(b, false)},
                                                {guard_lines(a, true), guard_lines(b, true)})},
                            Section{"Operations", "operations", operation_changes(a, b)}};
  if (output == Output::Json) {
    Json all{{"first", entries[0].id_text()}, {"second", entries[1].id_text()}};
    for (const Section& section : sections) all[section.key] = section_json(section);
    return print_json(std::move(all));
  }
  for (const int side : {0, 1}) {
    const graph::Specialization& known = entries[side].specialization;
    print_signed(side == 1, entries[side].id_text() + "  " + known.model + ", recorded at " +
                                describe_sizes(known, known.example_sizes));
  }
  for (const Section& section : sections) {
    std::cout << '\n'
              << styled(kBold, section.title) << (section.changes.empty() ? ": the same\n" : "\n");
    for (const Change& change : section.changes) {
      if (change.starts_group) {
        std::cout << styled(kDim, "at operation " + std::to_string(change.index)) << '\n';
      }
      print_signed(change.added, change.text);
    }
  }
}

}  // namespace polytrace::cli
