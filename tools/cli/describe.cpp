#include "describe.h"

#include <iostream>

#include "enumerations.h"
#include "graph/hasher.h"
#include "text.h"

namespace polytrace::cli {
namespace {

void repair_strings(Json& value) {
  if (value.is_string()) value = valid_utf8(value.get_ref<const std::string&>());
  if (!value.is_structured()) return;
  for (Json& item : value) repair_strings(item);
}

}  // namespace

void print_json(Json value) {
  repair_strings(value);
  std::cout << value.dump(2, ' ', /*ensure_ascii=*/true) << '\n';
}

Json guard_json(const guards::Guard& guard, std::span<const std::string> symbols) {
  return {{"condition", to_string(guard.condition, symbols)}, {"source", guard.source}};
}

Json head_json(const Stored& entry) {
  const graph::Specialization& known = entry.specialization;
  Json inputs = Json::array();
  auto size = known.example_sizes.begin();
  for (size_t input = 0; input < known.input_names.size(); ++input) {
    const graph::TensorType& type = known.graph->inputs[input];
    inputs.push_back({{"name", known.input_names[input]},
                      {"dtype", type.dtype},
                      {"device", type.device},
                      {"example", std::vector(size, size + type.rank)}});
    size += type.rank;
  }
  Json guards = Json::array();
  const auto symbols = symbol_names(known);
  for (const guards::Guard& guard : known.guards) guards.push_back(guard_json(guard, symbols));
  return {{"id", entry.id_text()},
          {"model", known.model},
          {"graph", graph::to_hex(graph_name(known))},
          {"torch_version", known.torch_version},
          {"operation_count", entry.operation_count},
          {"size", entry.file.size},
          {"last_use", iso_time(entry.file.last_use)},
          {"file", entry.file.name.text()},
          {"inputs", std::move(inputs)},
          {"guards", std::move(guards)}};
}

std::string type_text(const graph::TensorType& type) {
  return type.dtype + " on " + type.device + ", rank " + std::to_string(type.rank);
}

GraphText::GraphText(const graph::Specialization& specialization, bool numbered)
    : specialization_(specialization), numbered_(numbered), symbols_(symbol_names(specialization)) {
  int32_t index = 0;
  for (const std::string& name : specialization.input_names) names_[index++] = name;
  for (const graph::Weight& weight : specialization.graph->weights) {
    names_[weight.value] =
        "weight" + (numbered ? std::to_string(weight.value) : " " + type_text(weight.type));
  }
}

std::string GraphText::operand(const graph::Operand& operand) const {
  using Kind = graph::Operand::Kind;
  switch (operand.kind) {
    case Kind::Value:
      if (const auto named = names_.find(operand.index); named != names_.end())
        return named->second;
      return numbered_ ? "%" + std::to_string(operand.index) : "%";
    case Kind::Number:
      return to_string(operand.number, symbols_);
    case Kind::Slot:
      return "<number>";
    case Kind::Literal:
      return "<tensor>";
    case Kind::Generator:
      return operand.index < 0 ? "<generator>" : "generator" + std::to_string(operand.index);
    case Kind::Text:
      return "'" + operand.text + "'";
    case Kind::List:
      return "[" + operands(operand.items) + "]";
    case Kind::None:
      break;
  }
  return "None";
}

std::string GraphText::operands(std::span<const graph::Operand> operands) const {
  std::vector<std::string> parts;
  for (const graph::Operand& one : operands) parts.push_back(operand(one));
  return join(parts);
}

std::string GraphText::line(const graph::Operation& operation) const {
  std::vector<std::string> arguments;
  for (const graph::Operand& one : operation.operands) {
    const auto constant =
        one.kind == graph::Operand::Kind::Number ? one.number.as_constant() : std::nullopt;
    const int64_t* number = constant ? std::get_if<int64_t>(&*constant) : nullptr;
    const std::string_view name =
        number != nullptr ? enumerator_name(operation.name, arguments.size(), *number) : "";
    arguments.push_back(name.empty() ? operand(one) : std::string(name));
  }
  return (operation.results.empty() ? "" : operands(operation.results) + " = ") + operation.name +
         "(" + join(arguments) + ")" + (operation.modes.empty() ? "" : " with " + operation.modes) +
         (operation.raises ? " raises" : "");
}

std::vector<std::string> GraphText::lines() const {
  const graph::Graph& graph = *specialization_.graph;
  std::vector<std::string> all;
  all.reserve(graph.operations.size() + 1);
  for (const graph::Operation& operation : graph.operations) all.push_back(line(operation));
  all.push_back("return " + operands(graph.outputs) + " as " + graph.result_structure);
  return all;
}

}  // namespace polytrace::cli
