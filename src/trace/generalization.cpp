#include "trace/generalization.h"

#include <ATen/ScalarOps.h>

#include <algorithm>
#include <utility>

namespace polytrace::trace {
namespace {

using graph::Operand;

c10::IValue with_number(const c10::IValue& old, size_t element, guards::Number number) {
  const c10::IValue fresh = std::visit([](auto plain) { return c10::IValue(plain); }, number);
  if (is_wrapped_number(old)) return at::native::wrapped_scalar_tensor(fresh.toScalar());
  if (!old.isList()) return old.isDouble() ? c10::IValue(fresh.toScalar().toDouble()) : fresh;
  c10::impl::GenericList list = old.toList().copy();
  list.set(element, with_number(list.get(element), 0, number));
  return list;
}

graph::TensorType type_of(const Metadata& metadata) {
  return {std::string(c10::getDtypeNames(metadata.dtype).first),
          c10::DeviceTypeName(metadata.device.type(), /*lower_case=*/true),
          static_cast<int32_t>(metadata.rank())};
}

Operand describe_constant(const c10::IValue& constant) {
  if (const auto number = number_in(constant)) {
    return {Operand::Kind::Number, 0, guards::Expr::constant(*number)};
  }
  if (is_wrapped_number(constant) || constant.isComplexDouble()) return {Operand::Kind::Slot};
  if (constant.isNone() || constant.isTensor()) return {};
  if (constant.isGenerator()) return {Operand::Kind::Generator, -1};
  if (constant.isString()) return {Operand::Kind::Text, 0, {}, constant.toStringRef()};
  if (!constant.isList()) return {Operand::Kind::Text, 0, {}, c10::str(constant)};
  Operand list{Operand::Kind::List};
  for (const c10::IValue& item : constant.toListRef())
    list.items.push_back(describe_constant(item));
  return list;
}

Operand describe_value(ValueId id) {
  return id == kNoValue ? Operand{} : Operand{Operand::Kind::Value, id};
}

Operand describe(const Argument& argument) {
  switch (argument.kind) {
    case Argument::Kind::Constant:
      return describe_constant(argument.constant);
    case Argument::Kind::Literal:
      return {Operand::Kind::Literal};
    case Argument::Kind::Value:
      return describe_value(argument.value());
    case Argument::Kind::Generator:
      return {Operand::Kind::Generator, static_cast<int32_t>(argument.constant.toInt())};
    default:
      Operand list{Operand::Kind::List};
      for (const ValueId id : argument.values) list.items.push_back(describe_value(id));
      return list;
  }
}

std::vector<Operand> describe(std::span<const Argument> arguments) {
  std::vector<Operand> operands;
  operands.reserve(arguments.size());
  for (const Argument& argument : arguments) operands.push_back(describe(argument));
  return operands;
}

}  // namespace

bool is_arithmetic(const c10::Argument& formal, bool with_floats) {
  c10::TypePtr type = formal.type();
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  return type->kind() == c10::TypeKind::NumberType || type->kind() == c10::TypeKind::TensorType ||
         (with_floats && type->kind() == c10::TypeKind::FloatType);
}

Tape instantiate(const Tape& tape, const Generalization& general, std::span<const int64_t> sizes) {
  Tape instance = tape;
  for (const SizeUse& use : general.size_uses) {
    auto& arguments =
        use.node < instance.nodes.size() ? instance.nodes[use.node].arguments : instance.outputs;
    c10::IValue& constant = arguments[use.argument].constant;
    constant = with_number(constant, use.element, use.expr.evaluate(sizes));
  }
  return instance;
}

bool matches_prediction(const Tape& run, const Generalization& general,
                        std::span<const int64_t> sizes) {
  const auto has_shape = [&](const Value& value, const Shape& shape) {
    return std::ranges::equal(value.sizes, shape, [&](int64_t size, const guards::Expr& expr) {
      return expr.evaluate(sizes) == guards::Number(size);
    });
  };
  return std::ranges::equal(run.values, general.shapes, has_shape) &&
         std::ranges::all_of(general.layout_reads, [&](const LayoutRead& read) {
           return read.holds_for(run.values[read.value]);
         });
}

bool has_same_input_layouts(const Tape& run, const Generalization& general) {
  return std::ranges::all_of(general.layout_reads, [&](const LayoutRead& read) {
    return std::cmp_greater_equal(read.value, run.input_count) ||
           read.holds_for(run.values[read.value]);
  });
}

graph::Graph concrete_graph(const Tape& tape, std::string result_structure) {
  graph::Graph graph;
  for (size_t id = 0; id < tape.values.size(); ++id) {
    const Value& value = tape.values[id];
    if (value.origin == Value::Origin::Input) graph.inputs.push_back(type_of(value));
    if (value.origin == Value::Origin::State) {
      graph.weights.push_back({static_cast<int32_t>(id), type_of(value)});
    }
  }
  graph.operations.reserve(tape.nodes.size());
  for (const Node& node : tape.nodes) {
    graph.operations.push_back(
        {name_of(node.op), describe(node.arguments), describe(node.results),
         node.modes == 0 ? "" : tape.modes[node.modes].difference_from(tape.modes[0]),
         node.error != nullptr});
  }
  graph.outputs = describe(tape.outputs);
  graph.result_structure = std::move(result_structure);
  return graph;
}

graph::Graph general_graph(const Tape& tape, const Generalization& general, graph::Graph concrete) {
  graph::Graph graph = std::move(concrete);
  const auto open_slot = [](Operand& operand) {
    if (operand.kind == Operand::Kind::Number) operand = {Operand::Kind::Slot};
  };
  for (size_t n = 0; n < tape.nodes.size(); ++n) {
    const auto& formals = tape.nodes[n].op.schema().arguments();
    for (size_t i = 0; i < formals.size(); ++i) {
      if (is_arithmetic(formals[i], /*with_floats=*/true))
        open_slot(graph.operations[n].operands[i]);
    }
  }
  std::ranges::for_each(graph.outputs, open_slot);
  for (const SizeUse& use : general.size_uses) {
    auto& operands =
        use.node < graph.operations.size() ? graph.operations[use.node].operands : graph.outputs;
    Operand& operand = operands[use.argument];
    (operand.kind == Operand::Kind::List ? operand.items[use.element] : operand) = {
        Operand::Kind::Number, 0, use.expr};
  }
  return graph;
}

}  // namespace polytrace::trace
