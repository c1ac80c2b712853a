// Which graph serves each height and width, or each pair of two other sizes.
#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>
#include <system_error>

#include "axes.h"
#include "describe.h"
#include "graph/hasher.h"
#include "grid.h"
#include "shapes.h"
#include "text.h"
#include "verbs.h"

namespace polytrace::cli {
namespace {

constexpr int64_t kMaxSide = 256;
constexpr int64_t kDefaultSide = 24;
constexpr int64_t kLargestSize = int64_t{1} << 40;

// An entry that takes the inputs, with the symbols that vary down and across.
struct Candidate {
  const Stored* entry;
  Call call;
  std::array<int, 2> symbols;
};

std::vector<Candidate> candidates_among(const std::vector<Stored>& entries, const Axes& axes,
                                        const std::vector<Shape>& shapes) {
  std::vector<Candidate> found;
  std::string objection;
  for (const Stored& entry : entries) {
    Call call(entry.specialization);
    const auto down = axes.down.symbol_in(call);
    const auto across = axes.across.symbol_in(call);
    if (!down || !across) continue;
    const bool fits = std::ranges::none_of(shapes, [&](const Shape& shape) {
      const auto misfit = call.give(shape);
      objection = misfit.value_or(objection);
      return misfit.has_value();
    });
    if (fits) found.push_back({&entry, std::move(call), {*down, *across}});
  }
  if (!found.empty()) return found;
  throw std::runtime_error("cannot map " + entries[0].specialization.model + ": " +
                           (objection.empty() ? "no entry has both sizes" : objection));
}

// "8-23", "8..23", "8:23" or "8".
std::pair<int64_t, int64_t> parse_range(std::string_view text) {
  const auto whole = [](std::string_view digits) {
    int64_t number = 0;
    return std::from_chars(digits.begin(), digits.end(), number).ptr == digits.end() ? number : 0;
  };
  const size_t cut = std::min(text.find_first_of("-:"), text.find(".."));
  const int64_t first = whole(text.substr(0, cut));
  const int64_t last =
      cut == std::string_view::npos ? first : whole(text.substr(cut + (text[cut] == '.' ? 2 : 1)));
  if (first < 1 || last < first || last > kLargestSize) {
    throw std::runtime_error("'" + std::string(text) +
                             "' is not a rising range of sizes, such as 8-23");
  }
  return {first, last};
}

// Without a range, it starts a third of a side below the smallest of the candidates' sizes.
std::vector<int64_t> axis(const std::string& range, int64_t step,
                          const std::vector<Candidate>& candidates, int direction) {
  int64_t first = kLargestSize;
  for (const Candidate& candidate : candidates) {
    first = std::min(first, candidate.call.sizes()[candidate.symbols[direction]]);
  }
  first = std::max<int64_t>(first, 1);
  first -= step * std::min(kDefaultSide / 3, (first - 1) / step);
  int64_t last = first + step * (kDefaultSide - 1);
  if (!range.empty()) std::tie(first, last) = parse_range(range);
  if ((last - first) / step >= kMaxSide) {
    throw std::runtime_error("the range " + range + " has more than " + std::to_string(kMaxSide) +
                             " sizes: narrow it or raise --step");
  }
  std::vector<int64_t> sizes;
  for (int64_t size = first; size <= last; size += step) sizes.push_back(size);
  return sizes;
}

const Stored* server_of(std::vector<Candidate>& candidates, int64_t height, int64_t width) {
  for (Candidate& candidate : candidates) {
    candidate.call.give(candidate.symbols[0], height);
    candidate.call.give(candidate.symbols[1], width);
    if (guards::admits(candidate.entry->specialization.guards, candidate.call.sizes())) {
      return candidate.entry;
    }
  }
  return nullptr;
}

// Counts one more cell for `entry`, or for the holes, and returns its region.
int claim_cell(Grid& grid, const Stored* entry) {
  if (entry == nullptr) {
    ++grid.holes;
    return Grid::kHole;
  }
  const uint64_t hash = graph_name(entry->specialization);
  auto region = std::ranges::find(grid.regions, hash, &Grid::Region::graph_hash);
  if (region == grid.regions.end()) region = grid.regions.insert(region, {hash});
  ++region->cells;
  const std::string id = entry->id_text();
  if (std::ranges::count(region->entry_ids, id) == 0) region->entry_ids.push_back(id);
  return static_cast<int>(region - grid.regions.begin());
}

void write_svg(const std::string& path, const Grid& grid) {
  std::ofstream file(path);
  file << grid_svg(grid) << std::flush;
  if (!file) throw std::system_error(errno, std::generic_category(), "cannot write " + path);
}

}  // namespace

void map(const Catalog& catalog, const std::string& model, const MapOptions& options,
         Output output) {
  const std::vector<Stored> entries = catalog.heads(model);
  const std::string& name = entries[0].specialization.model;
  const Axes axes = choose_axes(entries, options);
  auto candidates = candidates_among(entries, axes, parse_shapes(options.shapes, entries));

  Grid grid{name + ": " + axes.text(), axis(options.heights, options.step, candidates, 0),
            axis(options.widths, options.step, candidates, 1)};
  Json cells = Json::array();
  for (const int64_t height : grid.heights) {
    auto& row = grid.rows.emplace_back();
    Json& ids = cells.emplace_back(Json::array());
    for (const int64_t width : grid.widths) {
      const Stored* entry = server_of(candidates, height, width);
      row.push_back(claim_cell(grid, entry));
      ids.push_back(entry != nullptr ? Json(entry->id_text()) : Json());
    }
  }
  if (!options.svg.empty()) write_svg(options.svg, grid);
  if (output == Output::Text) return print_grid(grid);

  Json graphs = Json::array();
  for (const Grid::Region& region : grid.regions) {
    graphs.push_back({{"graph", graph::to_hex(region.graph_hash)},
                      {"entries", region.entry_ids},
                      {"sizes", region.cells}});
  }
  print_json({{"model", name},
              {"input", axes.down.input},
              {"down", axes.down.text()},
              {"across", axes.across.text()},
              {"heights", grid.heights},
              {"widths", grid.widths},
              {"graphs", std::move(graphs)},
              {"holes", grid.holes},
              {"cells", std::move(cells)}});
}

}  // namespace polytrace::cli
