#include "explore/wording.h"

#include <algorithm>
#include <functional>
#include <iomanip>
#include <numeric>
#include <set>
#include <sstream>

namespace polytrace::explore {
namespace {

struct Clause {
  std::string text;
  std::function<bool(const Size&)> holds;
};

// The tightest bounds and period that all of `sizes` keep along one axis.
void add_clauses(std::span<const Size> sizes, const std::string& name, size_t axis,
                 std::vector<Clause>& bounds, std::vector<Clause>& periods) {
  const auto side = [=](const Size& size) { return size[axis]; };
  const int64_t least = side(std::ranges::min(sizes, {}, side));
  const int64_t most = side(std::ranges::max(sizes, {}, side));
  if (least == most) {
    periods.push_back({name + " == " + std::to_string(least),
                       [=](const Size& size) { return side(size) == least; }});
    return;
  }
  int64_t period = 0;
  for (const Size& size : sizes) period = std::gcd(period, side(size) - least);
  bounds.push_back({name + " >= " + std::to_string(least),
                    [=](const Size& size) { return side(size) >= least; }});
  bounds.push_back(
      {name + " <= " + std::to_string(most), [=](const Size& size) { return side(size) <= most; }});
  periods.push_back(
      {name + " % " + std::to_string(period) + " == " + std::to_string(least % period),
       [=](const Size& size) { return side(size) % period == least % period; }});
}

}  // namespace

std::string joined(std::span<const std::string> parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) {
    if (&part != parts.data()) text += separator;
    text += part;
  }
  return text;
}

std::string size_name(const Size& size) {
  std::string name;
  for (const int64_t value : size.values) name += (name.empty() ? "" : "x") + std::to_string(value);
  return name.empty() ? "the only size" : name;
}

std::string gist_of(const std::exception& error) {
  std::string text = error.what();
  constexpr std::string_view kLead = "RuntimeError: ";
  if (const size_t lead = text.rfind(kLead); lead != std::string::npos) {
    text.erase(0, lead + kLead.size());
  }
  text = text.substr(0, std::min(text.find("\n\n"), text.find("\nException raised from")));
  return text.substr(0, text.find_last_not_of('\n') + 1);
}

std::string draw_grid(const std::map<Size, char>& marks, std::string_view precedence) {
  std::map<std::string, std::map<int64_t, char>> cells;
  std::vector<std::string> rows;
  std::set<int64_t> columns;
  size_t digits = 0;
  for (const auto& [size, mark] : marks) {
    if (size.values.empty()) return "";
    const bool is_flat = size.values.size() == 1;
    const std::string row = is_flat ? "" : std::to_string(size[0]);
    const int64_t column = size[is_flat ? 0 : 1];
    if (!cells.contains(row)) rows.push_back(row);
    columns.insert(column);
    digits = std::max({digits, row.size(), std::to_string(column).size()});
    char& shown = cells[row].try_emplace(column, mark).first->second;
    if (precedence.find(mark) < precedence.find(shown)) shown = mark;
  }
  const auto cell = std::setw(static_cast<int>(digits) + 1);
  std::ostringstream grid;
  grid << "  " << cell << "";
  for (const int64_t column : columns) grid << cell << column;
  for (const std::string& row : rows) {
    grid << "\n  " << cell << row;
    for (const int64_t column : columns) {
      grid << cell << cells[row].try_emplace(column, ' ').first->second;
    }
  }
  return grid.str() + "\n";
}

std::optional<std::string> find_condition(std::span<const Size> working,
                                          std::span<const Size> failing,
                                          std::span<const std::string> axes) {
  if (working.empty() || failing.empty()) return std::nullopt;
  std::vector<Clause> clauses;
  std::vector<Clause> periods;
  for (size_t axis = 0; axis < axes.size(); ++axis)
    add_clauses(working, axes[axis], axis, clauses, periods);
  const auto is_square = [](const Size& size) { return size[0] == size[1]; };
  if (axes.size() > 1 && std::ranges::all_of(working, is_square))
    clauses.push_back({axes[0] + " == " + axes[1], is_square});
  clauses.insert(clauses.end(), periods.begin(), periods.end());

  const auto suffice = [&](const Clause* left_out) {
    return std::ranges::all_of(failing, [&](const Size& size) {
      return std::ranges::any_of(clauses, [&](const Clause& clause) {
        return &clause != left_out && !clause.holds(size);
      });
    });
  };
  if (!suffice(nullptr)) return std::nullopt;
  std::vector<std::string> needed;
  for (auto clause = clauses.begin(); clause != clauses.end();) {
    if (suffice(&*clause)) {
      clause = clauses.erase(clause);
    } else {
      needed.push_back(clause++->text);
    }
  }
  return joined(needed, " and ");
}

}  // namespace polytrace::explore
