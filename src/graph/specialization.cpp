#include "graph/specialization.h"

#include <algorithm>
#include <set>
#include <stdexcept>

#include "graph/hasher.h"

namespace polytrace::graph {
namespace {

// Input i becomes input `places[i]`, and each number becomes what it is at `sizes`.
void restate(std::span<Operand> operands, std::span<const int32_t> places,
             std::span<const int64_t> sizes) {
  for (Operand& operand : operands) {
    if (operand.kind == Operand::Kind::Value && operand.index < std::ssize(places)) {
      operand.index = places[operand.index];
    }
    if (operand.kind == Operand::Kind::Number) {
      operand.number = guards::Expr::constant(operand.number.evaluate(sizes));
    }
    restate(operand.items, places, sizes);
  }
}

// Whether the graph of `general` does what the example of `call` did, whose inputs are reordered.
// Expressions cannot be compared, since which of two equal sizes they name depends on the order.
bool covers_example(const Specialization& general, const Specialization& call) {
  const std::vector<std::string>& names = general.input_names;
  Graph concrete = *call.graph;
  std::vector<int32_t> places;
  std::vector<std::span<const int64_t>> shapes(names.size());
  std::span<const int64_t> rest = call.example_sizes;
  for (const TensorType& input : call.graph->inputs) {
    const auto place = std::ranges::find(names, call.input_names[places.size()]) - names.begin();
    places.push_back(static_cast<int32_t>(place));
    concrete.inputs[place] = input;
    shapes[place] = rest.first(input.rank);
    rest = rest.subspan(input.rank);
  }
  try {
    for (Operation& operation : concrete.operations) {
      restate(operation.operands, places, call.example_sizes);
      restate(operation.results, places, call.example_sizes);
    }
    restate(concrete.outputs, places, call.example_sizes);
  } catch (const std::domain_error&) {
    return false;
  }
  std::vector<int64_t> sizes;
  for (const auto shape : shapes) sizes.insert(sizes.end(), shape.begin(), shape.end());
  return !find_difference(*general.graph, sizes, concrete);
}

}  // namespace

uint64_t id_of(const Specialization& specialization) {
  Hasher hasher;
  hasher.add(specialization.model);
  hasher.add(specialization.torch_version);
  hasher.add(specialization.graph_hash);
  for (const guards::Guard& guard : specialization.guards) hasher.add(guard.condition.hash());
  return hasher.digest();
}

uint64_t graph_name(const Specialization& specialization) {
  return specialization.reordered_from != 0 ? specialization.reordered_from
                                            : specialization.graph_hash;
}

bool is_reordered(const Specialization& a, const Specialization& b) {
  if (a.input_names.size() != b.input_names.size() || a.input_names == b.input_names) return false;
  const std::set names(a.input_names.begin(), a.input_names.end());
  return names.size() == a.input_names.size() &&
         names == std::set(b.input_names.begin(), b.input_names.end());
}

bool share_graph(const Specialization& a, const Specialization& b) {
  return a.graph_hash == b.graph_hash ||
         (is_reordered(a, b) && covers_example(a, b) && covers_example(b, a));
}

std::vector<std::string> symbol_names(const Specialization& specialization) {
  std::vector<std::string> names;
  for (size_t input = 0; input < specialization.input_names.size(); ++input) {
    for (int dim = 0; dim < specialization.graph->inputs[input].rank; ++dim) {
      names.push_back(specialization.input_names[input] + ".size(" + std::to_string(dim) + ")");
    }
  }
  return names;
}

std::string describe_sizes(const Specialization& specialization, std::span<const int64_t> sizes) {
  std::string text;
  size_t symbol = 0;
  for (size_t input = 0; input < specialization.input_names.size(); ++input) {
    const int rank = specialization.graph->inputs[input].rank;
    text += (input ? ", " : "") + specialization.input_names[input] + (rank ? "=" : "=scalar");
    for (int dim = 0; dim < rank; ++dim) text += (dim ? "x" : "") + std::to_string(sizes[symbol++]);
  }
  return text.empty() ? "no tensors" : text;
}

}  // namespace polytrace::graph
