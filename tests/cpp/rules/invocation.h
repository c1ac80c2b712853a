// The cases as real calls, at any sizes.
#pragma once

#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <random>
#include <set>
#include <sstream>

#include "cases.h"
#include "ir/program.h"
#include "rules/shape_rules.h"

namespace polytrace::rules::testing {

using guards::Expr;
using ir::find_operator;
using Sizes = std::vector<int64_t>;

inline std::vector<std::string> words(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

inline Sizes evaluate(const Shape& shape, const Sizes& sizes) {
  Sizes values;
  for (const Expr& size : shape) values.push_back(std::get<int64_t>(size.evaluate(sizes)));
  return values;
}

inline c10::TypePtr without_optional(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type;
}

inline c10::IValue typed(const c10::TypePtr& type, guards::Number number) {
  const double real = std::visit([](auto value) { return static_cast<double>(value); }, number);
  if (type->kind() == c10::TypeKind::BoolType) return real != 0;
  if (type->kind() == c10::TypeKind::FloatType) return real;
  return std::visit([](auto value) { return c10::IValue(value); }, number);
}

inline std::vector<Expr> as_constants(const c10::IValue& value) {
  if (value.isBool()) return {Expr::constant(value.toBool())};
  if (value.isDouble()) return {Expr::constant(value.toDouble())};
  if (value.isInt()) return {value.toInt()};
  if (!value.isIntList()) return {};
  const Sizes list = value.toIntVector();
  return {list.begin(), list.end()};
}

// What an argument gets when neither the case nor the schema names a value.
inline c10::IValue filler(const c10::Argument& argument) {
  switch (argument.real_type()->kind()) {
    case c10::TypeKind::OptionalType:
      return {};
    case c10::TypeKind::ScalarTypeType:
      return c10::kDouble;
    case c10::TypeKind::DeviceObjType:
      return c10::Device(c10::kCPU);
    case c10::TypeKind::ListType:
      return Sizes{1};
    case c10::TypeKind::BoolType:
      return false;
    default:
      return typed(argument.type(), int64_t{1});
  }
}

// One case's call of one operator at concrete sizes, in both forms.
class Invocation {
 public:
  Invocation(const c10::OperatorHandle& op, const Case& one, Sizes sizes)
      : op_(op), sizes_(std::move(sizes)) {
    std::span<const TensorSpec> tensors = one.tensors;
    const auto is_tensor = [](const c10::Argument& argument) {
      return argument.type()->kind() == c10::TypeKind::TensorType;
    };
    const size_t single = std::ranges::count_if(op.schema().arguments(), is_tensor);
    for (const c10::Argument& argument : op.schema().arguments()) {
      const c10::TypePtr type = without_optional(argument.type());
      const bool is_list = type->kind() == c10::TypeKind::ListType;
      const c10::TypePtr element = is_list ? type->containedType(0) : type;
      const auto option = one.options.find(argument.name());
      if (without_optional(element)->kind() == c10::TypeKind::TensorType) {
        const size_t count = std::min(tensors.size(), is_list ? one.tensors.size() - single : 1);
        add_tensors(tensors.first(count), element, is_list);
        tensors = tensors.subspan(count);
      } else if (option != one.options.end()) {
        add_option(option->second, element, is_list);
      } else {
        const c10::IValue value = argument.default_value().value_or(filler(argument));
        add({value, as_constants(value), {}}, value);
      }
    }
  }

  // The sizes of the results, unless the operation refuses the call.
  std::optional<std::vector<Sizes>> run() const {
    torch::jit::Stack stack = stack_;
    try {
      op_.callBoxed(stack);
    } catch (const std::exception&) {
      return std::nullopt;
    }
    std::vector<Sizes> results;
    for (const c10::IValue& value : stack) {
      for (const at::Tensor& tensor :
           value.isTensor() ? std::vector{value.toTensor()} : value.toTensorVector()) {
        results.push_back(tensor.sizes().vec());
      }
    }
    return results;
  }

  const torch::jit::Stack& stack() const { return stack_; }

  std::vector<SymbolicArgument> arguments;
  std::vector<guards::Number> signature;  // Every size and number that the call depends on.

 private:
  void add(SymbolicArgument symbolic, c10::IValue real) {
    arguments.push_back(std::move(symbolic));
    stack_.push_back(std::move(real));
  }

  void add_tensors(std::span<const TensorSpec> specs, const c10::TypePtr& element, bool is_list) {
    SymbolicArgument symbolic;
    c10::impl::GenericList list(element);
    for (const TensorSpec& spec : specs) {
      if (spec.holds == Holds::Nothing) {
        symbolic.tensors.emplace_back();
        list.emplace_back();
        continue;
      }
      const auto dtype = std::array{c10::kFloat, c10::kLong, c10::kBool, c10::kComplexFloat}.at(
          static_cast<size_t>(spec.holds));
      const Sizes shape = evaluate(spec.shape, sizes_);
      signature.insert(signature.end(), shape.begin(), shape.end());
      symbolic.tensors.emplace_back(SymbolicTensor{spec.shape, dtype});
      list.emplace_back(dtype == c10::kLong ? at::zeros(shape, dtype) : at::ones(shape, dtype));
    }
    add(std::move(symbolic), is_list        ? c10::IValue(list)
                             : list.empty() ? c10::IValue()
                                            : list.get(0));
  }

  void add_option(const Option& option, const c10::TypePtr& element, bool is_list) {
    if (!option.text.empty()) return add({option.text, {}, {}}, option.text);
    c10::impl::GenericList list(element->kind() == c10::TypeKind::SymIntType ? c10::IntType::get()
                                                                             : element);
    for (const Expr& number : option.numbers) {
      signature.push_back(number.evaluate(sizes_));
      list.push_back(typed(element, signature.back()));
    }
    const c10::IValue value = is_list ? c10::IValue(list) : list.get(0);
    add({value, option.numbers, {}}, value);
  }

  c10::OperatorHandle op_;
  Sizes sizes_;
  torch::jit::Stack stack_;
};

// Half of the sizes stay as they are in `near`, and some become equal, as guards often demand.
inline Sizes draw_sizes(std::mt19937& random, Sizes near) {
  const bool is_fresh = near.empty();
  near.resize(kSymbols);
  const auto shared = static_cast<int64_t>(1 + random() % 9);
  for (int64_t& size : near) {
    if (is_fresh || random() % 2 == 0)
      size = random() % 3 == 0 ? shared : static_cast<int64_t>(1 + random() % 9);
  }
  return near;
}

// The rules without a case of their own must be for operators that work element by element.
inline void for_each_case(const std::function<void(const std::string&, const Case&)>& visit) {
  std::set<std::string> covered;
  for (const Case& one : cases()) {
    for (const std::string& name : words(one.operators)) visit(*covered.insert(name).first, one);
  }
  for (const c10::OperatorName& full_name : operators_with_rules()) {
    // The gather needs several ranks, which the Python tests start.
    if (!full_name.name.starts_with("aten::")) continue;
    const std::string name = c10::toString(full_name).substr(std::string_view("aten::").size());
    if (covered.contains(name)) continue;
    const Case of_floats = pointwise_case(name, Holds::Floats);
    const bool takes_floats =
        Invocation(find_operator(name), of_floats, Sizes(kSymbols, 2)).run().has_value();
    visit(name, takes_floats ? of_floats : pointwise_case(name, Holds::Indices));
  }
}

template <class Change>
torch::jit::Stack with_tensors(torch::jit::Stack stack, const Change& change) {
  for (c10::IValue& value : stack) {
    if (value.isTensor()) value = change(value.toTensor());
    if (!value.isTensorList()) continue;
    std::vector<at::Tensor> list = value.toTensorVector();
    std::ranges::transform(list, list.begin(), change);
    value = list;
  }
  return stack;
}

}  // namespace polytrace::rules::testing
