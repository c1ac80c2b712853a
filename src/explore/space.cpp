#include "explore/space.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <set>

#include "explore/wording.h"
#include "guards/normal_form.h"

namespace polytrace::explore {
namespace {

using guards::Expr;

// A size such as `h * w // 64` shows its law only around a base that it divides.
constexpr std::array<int64_t, 4> kLeastBases{0, 16, 32, 64};
// An axis whose inputs would have more elements than this, in all, may be extrapolated.
constexpr double kElementsAlongAnAxis = 1 << 26;
constexpr size_t kLinearityTests = 16;
constexpr int kTrials = 48;
constexpr int64_t kElementsOfATrial = 1 << 20;

Size with(Size size, size_t axis, int64_t value) {
  size.values[axis] = value;
  return size;
}

size_t index_of(const Axis& axis, int64_t value) {
  return std::ranges::lower_bound(axis.values, value) - axis.values.begin();
}

Size base_from(const Ranges& ranges, int64_t least) {
  Size base;
  for (const Axis& axis : ranges) {
    const bool moves = axis.example < least && least <= axis.values.back();
    base.values.push_back(moves ? axis.values[index_of(axis, least)] : axis.example);
  }
  return base;
}

void check_ranges(const Ranges& ranges) {
  if (ranges.size() > kMostAxes)
    throw std::invalid_argument("at most " + std::to_string(kMostAxes) + " axes can be explored");
  for (const Axis& axis : ranges) {
    if (!std::ranges::binary_search(axis.values, axis.example))
      throw std::invalid_argument("the example of " + axis.name + " is not in its range");
  }
}

}  // namespace

std::vector<size_t> symbols_in(const Expr& expr) {
  std::set<size_t> symbols;
  guards::find_node(expr, [&](const Expr& node) {
    if (node.op() == guards::Op::Symbol) symbols.insert(node.symbol_index());
    return false;
  });
  return {symbols.begin(), symbols.end()};
}

Space::Space(const Ranges& ranges, Prober prober) : prober_(std::move(prober)) {
  check_ranges(ranges);
  for (const int64_t least : kLeastBases) {
    const Size base = base_from(ranges, least);
    const Probe* found = base == base_ && at_base_ != nullptr ? nullptr : probe(base);
    if (found == nullptr) continue;
    base_ = base;
    at_base_ = found;
    has_random_form_ = prober_(base).form != found->form;
    fit(ranges);
    if (std::ranges::all_of(laws_, &Law::is_regular)) break;
  }
  if (at_base_ == nullptr) std::rethrow_exception(errors_.at(base_from(ranges, 0)));
  summarize();
}

const Probe* Space::probe(const Size& size) {
  const auto [known, is_new] = probes_.try_emplace(size);
  std::optional<Probe>& found = known->second;
  try {
    if (is_new) found = prober_(size);
  } catch (const std::exception&) {
    errors_[size] = std::current_exception();
  }
  if (found && at_base_ != nullptr && found->sizes.size() != at_base_->sizes.size()) {
    throw std::invalid_argument("the tensors that inputs gives at " + size_name(size) +
                                " differ in number or rank from those at " + size_name(base_) +
                                ": give ranges in which they do not, or a list of sizes");
  }
  return found ? &*found : nullptr;
}

void Space::fit(const Ranges& ranges) {
  axes_ = ranges;
  holes_.clear();
  form_axes_ = 0;
  std::vector<Table> tables;
  for (size_t axis = 0; axis < axes_.size(); ++axis) {
    auto table = extrapolate_along(axis);
    tables.push_back(table ? *std::move(table) : probe_along(axis));
  }
  laws_.clear();
  for (size_t symbol = 0; symbol < at_base_->sizes.size(); ++symbol)
    laws_.push_back(law_of(symbol, tables));
  test_laws();
}

// Only where probing is costly, and every size is linear in the axis.
std::optional<Space::Table> Space::extrapolate_along(size_t axis) {
  const std::vector<int64_t>& values = axes_[axis].values;
  if (values.size() <= 2 * kLinearityTests) return std::nullopt;
  const Probe* first = probe(with(base_, axis, values.front()));
  const Probe* last = probe(with(base_, axis, values.back()));
  if (first == nullptr || last == nullptr ||
      static_cast<double>(last->elements) * static_cast<double>(values.size()) <
          kElementsAlongAnAxis) {
    return std::nullopt;
  }
  Table table(values.size(), first->sizes);
  for (size_t i = 0; i < values.size(); ++i) {
    for (size_t symbol = 0; symbol < table[i].size(); ++symbol) {
      table[i][symbol] += (last->sizes[symbol] - first->sizes[symbol]) * (values[i] - values[0]) /
                          (values.back() - values[0]);
    }
  }
  for (size_t test = 1; test <= kLinearityTests; ++test) {
    for (const size_t i : {test, test * (values.size() - 1) / kLinearityTests}) {
      const Probe* found = probe(with(base_, axis, values[i]));
      if (found == nullptr || found->sizes != table[i] || found->form != at_base_->form)
        return std::nullopt;
    }
  }
  return table;
}

Space::Table Space::probe_along(size_t axis) {
  Axis& range = axes_[axis];
  Table table;
  std::vector<int64_t> kept;
  std::optional<Size> raising;
  for (const int64_t value : range.values) {
    const Size size = with(base_, axis, value);
    const Probe* found = probe(size);
    if (found == nullptr) {
      if (!raising) raising = size;
      continue;
    }
    if (found->form != at_base_->form && !has_random_form_) form_axes_ |= 1U << axis;
    kept.push_back(value);
    table.push_back(found->sizes);
  }
  try {
    if (raising) std::rethrow_exception(errors_.at(*raising));
  } catch (const std::exception& error) {
    holes_.push_back({*raising,
                      "inputs rejects " + std::to_string(range.values.size() - kept.size()) +
                          " of the values of " + range.name + ": " + gist_of(error),
                      Hole::Kind::Rejected});
  }
  range.values = std::move(kept);
  if (!std::ranges::binary_search(range.values, range.example)) range.example = base_[axis];
  return table;
}

Space::Law Space::law_of(size_t symbol, std::span<const Table> tables) {
  Law law;
  const int64_t origin = at_base_->sizes[symbol];
  for (size_t axis = 0; axis < axes_.size(); ++axis) {
    const Table& table = tables[axis];
    const std::vector<int64_t>& values = axes_[axis].values;
    // Whatever divides the base divides its double, so that no corner is rounded.
    const auto distance = [&](size_t i) { return std::abs(values[i] - 2 * base_[axis]); };
    std::optional<size_t> pivot;
    for (size_t i = 0; i < table.size(); ++i) {
      if (table[i][symbol] != origin && (!pivot || distance(i) < distance(*pivot))) pivot = i;
    }
    if (!pivot) continue;
    law.axes |= 1U << axis;
    Line& line = law.lines.emplace_back(Line{axis, values[*pivot]});
    for (const auto& sizes : table) {
      line.weights.push_back(static_cast<double>(sizes[symbol] - origin) /
                             static_cast<double>(table[*pivot][symbol] - origin));
    }
  }
  for (AxisSet corner = 0; corner < 1U << law.lines.size(); ++corner) {
    Size size = base_;
    for (size_t i = 0; i < law.lines.size(); ++i) {
      if (has_axis(corner, i)) size.values[law.lines[i].axis] = law.lines[i].pivot;
    }
    const Probe* found = probe(size);
    if (found == nullptr) law.rounding = Law::Rounding::Irregular;
    law.corners.push_back(found == nullptr ? 0 : static_cast<double>(found->sizes[symbol]));
  }
  return law;
}

int64_t Space::Law::blend(std::span<const double> weights) const {
  long double sum = 0;
  for (AxisSet corner = 0; corner < corners.size(); ++corner) {
    long double term = corners[corner];
    for (size_t i = 0; i < lines.size(); ++i)
      term *= has_axis(corner, i) ? weights[i] : 1 - weights[i];
    sum += term;
  }
  constexpr double kSlack = 1e-5;
  const auto value = static_cast<double>(sum);
  return static_cast<int64_t>(rounding == Rounding::Up ? std::ceil(value - kSlack)
                                                       : std::floor(value + kSlack));
}

// Seeded, and from all over the ranges as far as the inputs stay small.
std::vector<Size> Space::trial_sizes() {
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed)
  const int64_t allowed = std::max(kElementsOfATrial, 8 * at_base_->elements);
  std::vector<Size> sizes;
  double reach = 1.0 / 16;
  for (int trial = 0; trial < kTrials; ++trial) {
    Size size;
    for (const Axis& axis : axes_) {
      const auto near = static_cast<size_t>(reach * static_cast<double>(axis.values.size())) + 4;
      size.values.push_back(axis.values[random() % std::min(near, axis.values.size())]);
    }
    const Probe* found = probe(size);
    if (found == nullptr) continue;
    reach = found->elements > allowed ? reach * 0.7 : std::min(1.0, reach * 1.3);
    sizes.push_back(std::move(size));
  }
  return sizes;
}

void Space::test_laws() {
  const std::vector<Size> trials = trial_sizes();
  // A flag that passes a threshold does so at the far corner, if anywhere.
  std::vector<Size> for_form = trials;
  Size corner;
  auto elements = static_cast<double>(at_base_->elements);
  for (const Axis& axis : axes_) {
    elements *= static_cast<double>(axis.values.back()) /
                static_cast<double>(std::max<int64_t>(base_[corner.values.size()], 1));
    corner.values.push_back(axis.values.back());
  }
  if (elements <= kElementsAlongAnAxis) for_form.push_back(corner);
  for (const Size& trial : for_form) {
    Size without_form_axes = trial;
    for (size_t axis = 0; axis < axes_.size(); ++axis) {
      if (has_axis(form_axes_, axis)) without_form_axes.values[axis] = base_[axis];
    }
    const Probe* found = probe(without_form_axes);
    if (found != nullptr && found->form != at_base_->form && !has_random_form_)
      form_axes_ = (1U << axes_.size()) - 1;
  }
  for (size_t symbol = 0; symbol < laws_.size(); ++symbol) {
    const auto is_missed = [&](const Size& size) {
      return !laws_[symbol].is_regular() || value_of(symbol, size) != probe(size)->sizes[symbol];
    };
    if (laws_[symbol].is_regular() && std::ranges::any_of(trials, is_missed))
      laws_[symbol].rounding = Law::Rounding::Up;
    if (std::ranges::none_of(trials, is_missed)) continue;
    for (const Size& trial : trials) make_irregular(symbol, trial);
  }
}

// The lines do not show every axis that counts: `min(h, w)` is constant along both.
void Space::make_irregular(size_t symbol, const Size& exception) {
  Law& law = laws_[symbol];
  law.rounding = Law::Rounding::Irregular;
  const Probe* there = probe(exception);
  for (size_t axis = 0; axis < axes_.size(); ++axis) {
    if (has_axis(law.axes, axis)) continue;
    const Probe* beside = probe(with(exception, axis, base_[axis]));
    if (there == nullptr || beside == nullptr || beside->sizes[symbol] != there->sizes[symbol])
      law.axes |= 1U << axis;
  }
}

bool Space::correct(const Size& size, std::span<const int64_t> actual) {
  bool has_changed = false;
  for (size_t symbol = 0; symbol < std::min(actual.size(), laws_.size()); ++symbol) {
    if (!laws_[symbol].is_regular() || value_of(symbol, size) == actual[symbol]) continue;
    make_irregular(symbol, size);
    has_changed = true;
  }
  if (has_changed) summarize();
  return has_changed;
}

void Space::summarize() {
  stand_ins_.clear();
  bounds_.clear();
  for (size_t symbol = 0; symbol < laws_.size(); ++symbol) {
    const Law& law = laws_[symbol];
    const auto always = [&](auto&& test) {
      return std::ranges::all_of(
          probes_, [&](const auto& known) { return !known.second || test(known.second->sizes); });
    };
    size_t twin = 0;
    while (!always([&](const auto& sizes) { return sizes[twin] == sizes[symbol]; })) ++twin;
    const bool is_constant = law.is_regular() && law.lines.empty();
    stand_ins_.push_back(is_constant ? at_base_->sizes[symbol]
                                     : Expr::symbol(static_cast<int>(twin)));

    guards::Interval& bounds = bounds_[Expr::symbol(static_cast<int>(symbol))];
    if (!law.is_regular()) {
      bounds.low = always([&](const auto& sizes) { return sizes[symbol] > 0; }) ? 1 : 0;
      continue;
    }
    std::swap(bounds.low, bounds.high);
    for (AxisSet corner = 0; corner < law.corners.size(); ++corner) {
      std::vector<double> weights;
      for (const Line& line : law.lines) {
        const auto [least, most] = std::ranges::minmax(line.weights);
        weights.push_back(has_axis(corner, weights.size()) ? most : least);
      }
      const auto value = static_cast<double>(law.blend(weights));
      bounds = {std::min(bounds.low, value), std::max(bounds.high, value)};
    }
  }
}

Expr Space::symbol_of(size_t axis) const {
  return Expr::symbol(static_cast<int>(laws_.size() + axis));
}

int64_t Space::value_of(size_t symbol, const Size& size) {
  if (symbol >= laws_.size()) return size[symbol - laws_.size()];
  const Law& law = laws_[symbol];
  if (!law.is_regular()) {
    Size asked = base_;
    for (size_t axis = 0; axis < axes_.size(); ++axis) {
      if (has_axis(law.axes, axis)) asked.values[axis] = size[axis];
    }
    const Probe* found = probe(asked);
    return (found != nullptr ? found : at_base_)->sizes[symbol];
  }
  std::array<double, kMostAxes> weights{};
  for (size_t i = 0; i < law.lines.size(); ++i) {
    const Line& line = law.lines[i];
    weights[i] = line.weights[index_of(axes_[line.axis], size[line.axis])];
  }
  return law.blend(weights);
}

std::vector<int64_t> Space::symbols_at(const Size& size) {
  std::vector<int64_t> values(symbol_count());
  for (size_t symbol = 0; symbol < values.size(); ++symbol) values[symbol] = value_of(symbol, size);
  return values;
}

Expr Space::restate(const Expr& condition) const {
  try {
    const Expr plain = guards::transform(condition, [&](const Expr& node) {
      const bool is_size =
          node.op() == guards::Op::Symbol && node.symbol_index() < std::ssize(stand_ins_);
      return is_size ? stand_ins_[node.symbol_index()] : node;
    });
    const guards::Interval truth = guards::range_of(plain, bounds_);
    return truth.is_point() ? Expr::constant(truth.low > 0) : plain;
  } catch (const std::logic_error&) {
    return condition;  // It divides by a size that is 0, or has grown too large.
  }
}

AxisSet Space::axes_of(const Expr& expr) const {
  AxisSet axes = 0;
  for (const size_t symbol : symbols_in(expr))
    axes |= symbol < laws_.size() ? laws_[symbol].axes : 1U << (symbol - laws_.size());
  return axes;
}

AxisSet Space::irregular_axes_of(const Expr& expr) const {
  AxisSet axes = 0;
  for (const size_t symbol : symbols_in(expr)) {
    if (symbol < laws_.size() && !laws_[symbol].is_regular()) axes |= laws_[symbol].axes;
  }
  return axes;
}

}  // namespace polytrace::explore
