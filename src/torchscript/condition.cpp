#include "torchscript/condition.h"

#include <algorithm>
#include <functional>
#include <iomanip>
#include <numeric>
#include <set>
#include <sstream>

#include "torchscript/syntax.h"

namespace polytrace::torchscript {
namespace {

struct Clause {
  std::string text;
  std::function<bool(Size)> holds;
};

// The tightest bounds and period that all of `sizes` keep along one side.
void add_clauses(std::span<const Size> sizes, const std::string& name, int64_t Size::* side,
                 std::vector<Clause>& bounds, std::vector<Clause>& periods) {
  const int64_t least = std::ranges::min(sizes, {}, side).*side;
  const int64_t most = std::ranges::max(sizes, {}, side).*side;
  if (least == most) {
    periods.push_back(
        {name + " == " + std::to_string(least), [=](Size size) { return size.*side == least; }});
    return;
  }
  int64_t period = 0;
  for (const Size& size : sizes) period = std::gcd(period, size.*side - least);
  bounds.push_back(
      {name + " >= " + std::to_string(least), [=](Size size) { return size.*side >= least; }});
  bounds.push_back(
      {name + " <= " + std::to_string(most), [=](Size size) { return size.*side <= most; }});
  periods.push_back(
      {name + " % " + std::to_string(period) + " == " + std::to_string(least % period),
       [=](Size size) { return size.*side % period == least % period; }});
}

}  // namespace

std::string size_name(Size size) {
  return std::to_string(size.first) + "x" + std::to_string(size.second);
}

std::string draw_grid(const std::map<Size, char>& marks) {
  std::set<int64_t> heights;
  std::set<int64_t> widths;
  size_t digits = 0;
  for (const auto& [size, mark] : marks) {
    heights.insert(size.first);
    widths.insert(size.second);
    digits = std::max(digits, std::to_string(std::max(size.first, size.second)).size());
  }
  const auto cell = std::setw(static_cast<int>(digits) + 1);
  std::ostringstream grid;
  grid << "  " << cell << "";
  for (const int64_t width : widths) grid << cell << width;
  for (const int64_t height : heights) {
    grid << "\n  " << cell << height;
    for (const int64_t width : widths) {
      const auto mark = marks.find({height, width});
      grid << cell << (mark == marks.end() ? ' ' : mark->second);
    }
  }
  return grid.str() + "\n";
}

std::optional<std::string> find_condition(std::span<const Size> working,
                                          std::span<const Size> failing) {
  if (working.empty() || failing.empty()) return std::nullopt;
  std::vector<Clause> clauses;
  std::vector<Clause> periods;
  add_clauses(working, "H", &Size::first, clauses, periods);
  add_clauses(working, "W", &Size::second, clauses, periods);
  const auto is_square = [](Size size) { return size.first == size.second; };
  if (std::ranges::all_of(working, is_square)) clauses.push_back({"H == W", is_square});
  clauses.insert(clauses.end(), periods.begin(), periods.end());

  const auto suffice = [&](const Clause* left_out) {
    return std::ranges::all_of(failing, [&](Size size) {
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

}  // namespace polytrace::torchscript
