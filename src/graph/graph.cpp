#include "graph/graph.h"

#include <algorithm>
#include <stdexcept>

#include "graph/hasher.h"

namespace polytrace::graph {
namespace {

using Kind = Operand::Kind;

void add(Hasher& hasher, std::span<const Operand> operands) {
  hasher.add(operands.size());
  for (const Operand& operand : operands) {
    hasher.add(static_cast<uint64_t>(operand.kind));
    if (operand.kind == Kind::Value || operand.kind == Kind::Generator) hasher.add(operand.index);
    if (operand.kind == Kind::Number) hasher.add(operand.number.hash());
    if (operand.kind == Kind::Text) hasher.add(operand.text);
    if (operand.kind == Kind::List) add(hasher, operand.items);
  }
}

void add(Hasher& hasher, const TensorType& type) {
  hasher.add(type.dtype);
  hasher.add(type.device);
  hasher.add(type.rank);
}

bool evaluates_to(const guards::Expr& general, std::span<const int64_t> sizes,
                  const guards::Expr& concrete) {
  try {
    return guards::Expr::constant(general.evaluate(sizes)) == concrete;
  } catch (const std::domain_error&) {
    return false;
  }
}

bool match(std::span<const Operand> general, std::span<const int64_t> sizes,
           std::span<const Operand> concrete) {
  return std::ranges::equal(general, concrete, [&](const Operand& a, const Operand& b) {
    if (a.kind == Kind::Slot) return b.kind == Kind::Slot || b.kind == Kind::Number;
    if (a.kind != b.kind) return false;
    if (a.kind == Kind::Number) {
      return a.number == b.number || evaluates_to(a.number, sizes, b.number);
    }
    return a.index == b.index && a.text == b.text && match(a.items, sizes, b.items);
  });
}

}  // namespace

uint64_t hash(const Graph& graph) {
  Hasher hasher;
  hasher.add(graph.inputs.size());
  for (const TensorType& input : graph.inputs) add(hasher, input);
  hasher.add(graph.weights.size());
  for (const Weight& weight : graph.weights) {
    hasher.add(weight.value);
    add(hasher, weight.type);
  }
  hasher.add(graph.operations.size());
  for (const Operation& operation : graph.operations) {
    hasher.add(operation.name);
    add(hasher, operation.operands);
    add(hasher, operation.results);
    hasher.add(operation.modes);
    hasher.add(operation.raises);
  }
  add(hasher, graph.outputs);
  hasher.add(graph.result_structure);
  return hasher.digest();
}

std::optional<std::string> find_difference(const Graph& general, std::span<const int64_t> sizes,
                                           const Graph& concrete) {
  if (general.inputs != concrete.inputs) return "the inputs differ in number, rank, type or device";
  const size_t shared = std::min(general.operations.size(), concrete.operations.size());
  for (size_t i = 0; i < shared; ++i) {
    const Operation& a = general.operations[i];
    const Operation& b = concrete.operations[i];
    if (a.name != b.name) {
      return "operation " + std::to_string(i) + " is " + b.name + " instead of " + a.name;
    }
    if (a.modes != b.modes || a.raises != b.raises || !match(a.operands, sizes, b.operands) ||
        !match(a.results, sizes, b.results)) {
      return "operation " + std::to_string(i) + ", " + a.name + ", has other arguments";
    }
  }
  if (general.operations.size() != concrete.operations.size()) {
    return "there are " + std::to_string(concrete.operations.size()) + " operations instead of " +
           std::to_string(general.operations.size());
  }
  if (general.weights != concrete.weights) return "the weights differ in rank, type or device";
  if (general.result_structure != concrete.result_structure ||
      !match(general.outputs, sizes, concrete.outputs)) {
    return "the result is put together differently";
  }
  return std::nullopt;
}

}  // namespace polytrace::graph
