// Looks rules up and hands them their arguments: the only file here that includes libtorch.
#include "rules/shape_rules.h"

#include <algorithm>
#include <sstream>
#include <unordered_map>

#include "rules/families.h"

namespace polytrace::rules {
namespace {

using Table = std::unordered_map<c10::OperatorName, Rule>;

Table build_table() {
  Table table;
  for (const auto family :
       {attention_rules, convolution_rules, factory_rules, indexing_rules, joining_rules,
        matrix_product_rules, normalization_rules, padding_rules, pointwise_rules, pooling_rules,
        reduction_rules, resampling_rules, slicing_rules, view_rules}) {
    for (const Rule& rule : family()) {
      std::istringstream names{std::string(rule.operators)};
      for (std::string name; names >> name;) {
        const size_t dot = name.find('.');
        const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
        const std::string space = name.find("::") == std::string::npos ? "aten::" : "";
        const c10::OperatorName key(space + name.substr(0, dot), overload);
        const bool is_new = table.emplace(key, rule).second;
        TORCH_INTERNAL_ASSERT(is_new, "two shape rules for ", name);
      }
    }
  }
  return table;
}

const Table& table() {
  static const Table table = build_table();
  return table;
}

const Rule* find_rule(const c10::FunctionSchema& schema) {
  const auto entry = table().find(schema.operator_name());
  return entry == table().end() ? nullptr : &entry->second;
}

const SymbolicTensor& only_tensor(const SymbolicArgument& argument) {
  const auto& tensor = argument.tensors.at(0);
  if (!tensor) throw NotCovered("a tensor is missing");
  return *tensor;
}

}  // namespace

int Query::argument_count() const { return static_cast<int>(schema_.arguments().size()); }
size_t Query::result_count() const { return schema_.returns().size(); }

const SymbolicArgument* Query::find(Key key) const {
  const auto& declared = schema_.arguments();
  const int64_t position =
      key.position >= 0
          ? key.position
          : std::ranges::find(declared, key.name, &c10::Argument::name) - declared.begin();
  return position < argument_count() ? &arguments_[position] : nullptr;
}

const SymbolicArgument& Query::at(Key key) const {
  const SymbolicArgument* argument = find(key);
  if (argument == nullptr) throw NotCovered("the schema lacks an argument");
  return *argument;
}

bool Query::has(Key key) const {
  const SymbolicArgument* argument = find(key);
  return argument != nullptr && (!argument->value.isNone() || !argument->numbers.empty() ||
                                 (!argument->tensors.empty() && argument->tensors[0].has_value()));
}

const Shape& Query::shape(Key key) const { return only_tensor(at(key)).shape; }

std::vector<const Shape*> Query::shapes(Key key) const {
  std::vector<const Shape*> all;
  for (const auto& tensor : at(key).tensors) all.push_back(tensor ? &tensor->shape : nullptr);
  return all;
}

bool Query::holds_mask(Key key) const {
  return std::ranges::any_of(at(key).tensors, [](const auto& tensor) {
    return tensor && (tensor->dtype == c10::kBool || tensor->dtype == c10::kByte);
  });
}

int64_t Query::element_bytes(Key tensor_or_dtype) const {
  const SymbolicArgument& argument = at(tensor_or_dtype);
  return static_cast<int64_t>(c10::elementSize(
      argument.tensors.empty() ? argument.value.toScalarType() : only_tensor(argument).dtype));
}

bool Query::is_int64(Key dtype) const {
  return has(dtype) && at(dtype).value.toScalarType() == c10::kLong;
}

std::string_view Query::text(Key key) const { return at(key).value.toStringRef(); }

std::span<const Expr> Query::numbers(Key key) const {
  const SymbolicArgument* argument = find(key);
  return argument != nullptr ? argument->numbers : std::span<const Expr>();
}

std::optional<std::vector<Shape>> result_shapes(const c10::FunctionSchema& schema,
                                                std::span<const SymbolicArgument> arguments,
                                                guards::GuardSet& guards) {
  const Rule* rule = find_rule(schema);
  if (rule == nullptr) return std::nullopt;
  TORCH_CHECK(arguments.size() == schema.arguments().size(), "wrong number of arguments for ",
              schema.name());
  try {
    return rule->shapes(Query(schema, arguments.data(), guards));
  } catch (const std::logic_error&) {
    // Outside the rule's formula, or past the limits on an expression.
    return std::nullopt;
  }
}

bool has_rule(const c10::FunctionSchema& schema) { return find_rule(schema) != nullptr; }

std::vector<c10::OperatorName> operators_with_rules() {
  std::vector<c10::OperatorName> names;
  for (const auto& [name, rule] : table()) names.push_back(name);
  return names;
}

}  // namespace polytrace::rules
