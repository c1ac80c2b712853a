#include "shapes.h"

#include <algorithm>
#include <charconv>
#include <set>

#include "guards/arithmetic.h"
#include "text.h"

namespace polytrace::cli {
namespace {

std::string_view trimmed(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  while (text.ends_with(' ')) text.remove_suffix(1);
  return text;
}

std::string_view unwrapped(std::string_view text) {
  text = trimmed(text);
  if (text.starts_with("torch.Size")) text.remove_prefix(10);
  const bool wrapped = (text.starts_with('(') && text.ends_with(')')) ||
                       (text.starts_with('[') && text.ends_with(']'));
  return wrapped ? text.substr(1, text.size() - 2) : text;
}

void collect_symbols(const guards::Expr& expr, std::set<int>& symbols) {
  if (expr.op() == guards::Op::Symbol) symbols.insert(expr.symbol_index());
  for (const guards::Expr& operand : expr.operands()) collect_symbols(operand, symbols);
}

// The least positive size of `symbol` at which the two sides meet, if they draw steadily together,
// as they do in `a == 8 * b` and `a // 8 == b`.
std::optional<int64_t> solve(const guards::Expr& equality, int symbol, std::vector<int64_t> sizes) {
  const auto gap = [&](int64_t size) {
    sizes[symbol] = size;
    return guards::to_double(equality.operands()[0].evaluate(sizes)) -
           guards::to_double(equality.operands()[1].evaluate(sizes));
  };
  try {
    if (gap(sizes[symbol]) == 0) return sizes[symbol];
    const double at_one = gap(1);
    int64_t low = 1;
    for (int64_t high = int64_t{1} << 31; low < high;) {
      const int64_t middle = (low + high) / 2;
      if (gap(middle) * at_one > 0) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return gap(low) == 0 ? std::optional(low) : std::nullopt;
  } catch (const std::domain_error&) {
    return std::nullopt;
  }
}

}  // namespace

Shape parse_shape(const std::string& text) {
  const size_t equals = text.rfind('=');
  Shape shape;
  std::string_view rest = text;
  if (equals != std::string::npos) {
    shape.input = trimmed(rest.substr(0, equals));
    rest.remove_prefix(equals + 1);
  }
  rest = trimmed(unwrapped(unwrapped(rest)));
  if (rest == "scalar") return shape;
  const auto refuse = [&](const std::string& cause) {
    throw std::runtime_error("the shape '" + text + "' " + cause +
                             ": write it as in sample=2x4x64x64");
  };
  while (!rest.empty()) {
    int64_t size = 0;
    const auto [end, error] = std::from_chars(rest.begin(), rest.end(), size);
    if (error == std::errc::result_out_of_range) refuse("has a size that is too large");
    if (error != std::errc()) refuse("has '" + std::string(rest) + "' where a size belongs");
    if (size < 0) refuse("has a negative size");
    shape.sizes.push_back(size);
    rest = trimmed({end, rest.end()});
    for (const std::string_view separator : {"x", "X", "×", ","}) {
      if (!rest.starts_with(separator)) continue;
      rest = trimmed(rest.substr(separator.size()));
      if (rest.empty() && separator != ",") refuse("lacks its last size");
      break;
    }
  }
  return shape;
}

std::vector<Shape> parse_shapes(const std::vector<std::string>& texts,
                                const std::vector<Stored>& entries) {
  std::vector<std::string> inputs;
  for (const Stored& entry : entries) {
    for (const std::string& name : entry.specialization.input_names) {
      if (std::ranges::count(inputs, name) == 0) inputs.push_back(name);
    }
  }
  std::vector<Shape> shapes;
  for (const std::string& text : texts) {
    Shape shape = parse_shape(text);
    if (shape.input.empty() && !inputs.empty()) shape.input = inputs[0];
    if (std::ranges::count(inputs, shape.input) == 0) {
      throw std::runtime_error(entries[0].specialization.model + " has no input named '" +
                               shape.input + "': it takes " +
                               (inputs.empty() ? "no tensors" : join(inputs)));
    }
    if (std::ranges::count(shapes, shape.input, &Shape::input) > 0) {
      throw std::runtime_error("the shape of '" + shape.input + "' is given twice");
    }
    shapes.push_back(std::move(shape));
  }
  return shapes;
}

Call::Call(const graph::Specialization& specialization)
    : specialization_(&specialization),
      sizes_(specialization.example_sizes),
      given_(sizes_.size()) {
  for (const guards::Guard& guard : specialization.guards) collect_ties(guard.condition);
}

void Call::collect_ties(const guards::Expr& condition) {
  if (condition.op() == guards::Op::And) {
    for (const guards::Expr& part : condition.operands()) collect_ties(part);
  }
  if (condition.op() != guards::Op::Eq) return;
  std::set<int> symbols;
  collect_symbols(condition, symbols);
  if (symbols.size() < 2) return;
  Tie tie{condition, {symbols.begin(), symbols.end()}};
  for (const int a : symbols) {
    for (const int b : symbols) {
      if (a == b || sizes_[a] != sizes_[b]) continue;
      std::vector<int64_t> grown = sizes_;
      grown[b] = ++grown[a];
      if (guards::admits(std::vector{guards::Guard{condition}}, grown))
        tie.twins.emplace_back(a, b);
    }
  }
  ties_.push_back(std::move(tie));
}

std::optional<std::pair<int, int>> Call::find_input(const std::string& name) const {
  int symbol = 0;
  for (size_t input = 0; input < specialization_->input_names.size(); ++input) {
    const int rank = specialization_->graph->inputs[input].rank;
    if (specialization_->input_names[input] == name) return std::pair(symbol, rank);
    symbol += rank;
  }
  return std::nullopt;
}

std::optional<std::string> Call::give(const Shape& shape) {
  const auto found = find_input(shape.input);
  if (!found) return "it was recorded without " + shape.input;
  auto [symbol, rank] = *found;
  if (rank != std::ssize(shape.sizes)) {
    return "it takes " + shape.input + " with rank " + std::to_string(rank) + ", not " +
           std::to_string(shape.sizes.size());
  }
  for (const int64_t size : shape.sizes) give(symbol++, size);
  return std::nullopt;
}

void Call::give(int symbol, int64_t size) {
  sizes_[symbol] = size;
  given_[symbol] = true;
}

std::vector<int64_t> Call::sizes() const {
  std::vector<int64_t> sizes = sizes_;
  std::vector<bool> settled = given_;
  const auto is_open = [&](int symbol) { return !settled[symbol]; };
  // `tokens + words == token_ids + word_ids` has many solutions, and the example shows which is
  // meant.
  const auto follow_twin = [&](const Tie& tie) {
    const auto twin = std::ranges::find_if(
        tie.twins, [&](const auto& pair) { return settled[pair.first] && is_open(pair.second); });
    if (twin == tie.twins.end()) return false;
    sizes[twin->second] = sizes[twin->first];
    settled[twin->second] = true;
    return true;
  };
  for (bool progress = true; progress || std::ranges::any_of(ties_, follow_twin);) {
    progress = false;
    for (const Tie& tie : ties_) {
      if (std::ranges::count_if(tie.symbols, is_open) != 1) continue;
      const int symbol = *std::ranges::find_if(tie.symbols, is_open);
      sizes[symbol] = solve(tie.equality, symbol, sizes).value_or(sizes[symbol]);
      settled[symbol] = true;
      progress = true;
    }
  }
  return sizes;
}

}  // namespace polytrace::cli
