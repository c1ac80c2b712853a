#include "grid.h"

#include <algorithm>
#include <array>
#include <iostream>
#include <sstream>

#include "graph/hasher.h"
#include "text.h"

namespace polytrace::cli {
namespace {

struct Colour {
  const char* svg;
  const char* terminal;
};

// Okabe and Ito's palette, which colour-blind readers can tell apart.
constexpr std::array<Colour, 6> kColours{{{"#56b4e9", "30;48;5;74"},
                                          {"#e69f00", "30;48;5;214"},
                                          {"#2fbf97", "30;48;5;36"},
                                          {"#f0e442", "30;48;5;227"},
                                          {"#cc79a7", "30;48;5;175"},
                                          {"#e8762c", "30;48;5;166"}}};

Colour colour_of(int region) {
  return region == Grid::kHole ? Colour{"#f1f1f1", "2"} : kColours[region % kColours.size()];
}

char letter_of(int region) {
  if (region == Grid::kHole) return '.';
  if (region >= 52) return '#';
  return static_cast<char>(region < 26 ? 'A' + region : 'a' + region - 26);
}

std::vector<std::pair<int, std::string>> legend_of(const Grid& grid) {
  constexpr size_t kMostIds = 3;
  std::vector<std::pair<int, std::string>> legend;
  for (const Grid::Region& region : grid.regions) {
    std::vector<std::string> ids;
    for (const std::string& id : region.entry_ids) {
      if (ids.size() < kMostIds) ids.push_back(id.substr(0, 8));
    }
    const size_t more = region.entry_ids.size() - ids.size();
    legend.emplace_back(legend.size(), "graph " + graph::to_hex(region.graph_hash).substr(0, 8) +
                                           ": " + counted(region.cells, "size", "sizes") +
                                           (ids.size() == 1 ? ", entry " : ", entries ") +
                                           join(ids, " ") +
                                           (more > 0 ? " +" + std::to_string(more) : ""));
  }
  legend.emplace_back(Grid::kHole, "no entry: " + counted(grid.holes, "size", "sizes"));
  return legend;
}

std::string terminal_cell(int region) {
  return styled(colour_of(region).terminal, {letter_of(region), ' '});
}

// How many columns lie between two labelled ones.
size_t label_gap(const Grid& grid) { return grid.widths.back() < 100000 ? 4 : 12; }

}  // namespace

void print_grid(const Grid& grid) {
  const size_t margin = std::to_string(grid.heights.back()).size() + 1;
  std::string labels;
  for (size_t column = 0; column < grid.widths.size(); column += label_gap(grid)) {
    labels.resize(margin + 2 * column, ' ');
    labels += std::to_string(grid.widths[column]);
  }
  std::cout << styled(kBold, printable(grid.title)) << "\n\n" << labels << '\n';
  for (size_t row = 0; row < grid.rows.size(); ++row) {
    const std::string label = std::to_string(grid.heights[row]) + " ";
    std::cout << std::string(margin - label.size(), ' ') << label;
    for (const int region : grid.rows[row]) std::cout << terminal_cell(region);
    std::cout << '\n';
  }
  std::cout << '\n';
  for (const auto& [region, text] : legend_of(grid)) {
    std::cout << terminal_cell(region) << ' ' << text << '\n';
  }
}

std::string grid_svg(const Grid& grid) {
  constexpr size_t kCell = 18;
  constexpr size_t kLetter = 7;  // the width of one, rounded up
  constexpr size_t kPadding = 16;
  constexpr size_t kTop = 60;
  const size_t left = kPadding + kLetter * (std::to_string(grid.heights.back()).size() + 1);
  const size_t legend_top = kTop + kCell * grid.heights.size() + 12;
  const auto legend = legend_of(grid);
  size_t width = std::max(left + kCell * grid.widths.size(),
                          kPadding + kLetter * printable(grid.title).size());
  for (const auto& [region, text] : legend) {
    width = std::max(width, left + kCell + kLetter * (text.size() + 1));
  }
  width += kPadding;
  const size_t height = legend_top + (kCell + 4) * legend.size() + 8;

  std::ostringstream svg;
  const auto write = [&](size_t x, size_t y, const char* anchor, const std::string& text) {
    svg << "<text x='" << x << "' y='" << y + 13 << "' text-anchor='" << anchor << "'>"
        << xml_escaped(text) << "</text>";
  };
  const auto cell = [&](size_t x, size_t y, int region) {
    svg << "<rect x='" << x << "' y='" << y << "' width='" << kCell - 1 << "' height='" << kCell - 1
        << "' fill='" << colour_of(region).svg << "'/>";
    if (region != Grid::kHole) write(x + kCell / 2, y, "middle", {letter_of(region)});
  };
  svg << "<svg xmlns='http://www.w3.org/2000/svg' width='" << width << "' height='" << height
      << "' viewBox='0 0 " << width << ' ' << height
      << "' font-family='monospace' font-size='11' fill='#222'>\n<title>" << xml_escaped(grid.title)
      << "</title>\n<rect width='100%' height='100%' fill='#fff'/>\n";
  write(kPadding, 12, "start", grid.title);
  for (size_t column = 0; column < grid.widths.size(); column += label_gap(grid)) {
    write(left + kCell * column + kCell / 2, kTop - kCell, "middle",
          std::to_string(grid.widths[column]));
  }
  for (size_t row = 0; row < grid.rows.size(); ++row) {
    const size_t y = kTop + kCell * row;
    svg << '\n';
    write(left - 5, y, "end", std::to_string(grid.heights[row]));
    for (size_t column = 0; column < grid.widths.size(); ++column) {
      cell(left + kCell * column, y, grid.rows[row][column]);
    }
  }
  for (size_t line = 0; line < legend.size(); ++line) {
    const size_t y = legend_top + (kCell + 4) * line;
    svg << '\n';
    cell(left, y, legend[line].first);
    write(left + kCell + kLetter, y, "start", legend[line].second);
  }
  svg << "\n</svg>\n";
  return svg.str();
}

}  // namespace polytrace::cli
