// A list of operations with their constants, sizes and strides: a tape, or a plan made of one.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/DimVector.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <exception>
#include <optional>
#include <span>
#include <vector>

#include "guards/expr.h"
#include "ir/modes.h"
#include "ir/traits.h"

namespace polytrace::ir {

using ValueId = int32_t;
inline constexpr ValueId kNoValue = -1;
inline constexpr int32_t kNoSlot = -1;

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// What a call is given, each tensor once. For a program, one for each value from outside that has
// neither a `state` nor a `slot`.
struct Inputs {
  std::vector<at::Tensor> tensors;
  std::vector<at::Generator> generators;
  std::vector<at::Tensor> weights;  // what the model has in each of its slots now

  // Every size of every tensor: the values of the symbols.
  std::vector<int64_t> sizes() const;
};

// All that is known of a tensor but its data.
struct Metadata {
  c10::DimVector sizes;
  c10::DimVector strides;
  c10::ScalarType dtype{};
  c10::Device device = c10::kCPU;
  c10::DispatchKeySet keys;
  bool requires_grad = false;

  static Metadata of(const at::Tensor& tensor);
  bool describes(const at::Tensor& tensor) const;
  bool operator==(const Metadata&) const = default;
  int64_t rank() const { return static_cast<int64_t>(sizes.size()); }
  int64_t element_count() const { return c10::multiply_integers(sizes); }
  // Its elements fill its memory, in some order.
  bool is_dense() const;
  // Its memory is yet to be negated or conjugated, or stands for zeros.
  bool is_lazy() const;
};

struct Value : Metadata {
  enum class Origin : uint8_t { Input, State, Result };

  Origin origin = Origin::Result;
  ValueId storage = kNoValue;    // the first value that lived in the same memory
  at::Tensor state;              // the model's own tensor, unless each run is given one
  int32_t slot = kNoSlot;        // its position among a run's weights, if it has one
  bool restores_layout = false;  // a plan must give it these strides, and memory of its own

  bool is_outside() const { return origin != Origin::Result; }
};

// An argument or a result of an operation.
struct Argument {
  enum class Kind : uint8_t {
    Constant,
    Literal,  // `constant` is a tensor built from plain numbers, cloned for each run
    Value,
    ValueList,
    OptionalValueList,  // may hold kNoValue
    Generator,          // `constant` is its position among the inputs
  };

  static Argument of_constant(c10::IValue constant) {
    return {Kind::Constant, std::move(constant)};
  }
  static Argument of_value(ValueId id) { return {Kind::Value, {}, {id}}; }
  // `value_of` numbers each defined tensor. Anything else is taken for a constant.
  static Argument of(const c10::IValue& given,
                     c10::function_ref<ValueId(const at::Tensor&)> value_of);
  ValueId value() const { return kind == Kind::Value ? values[0] : kNoValue; }
  // None, or an undefined tensor.
  bool is_none() const;
  // A constant int, float or bool, wrapped in a tensor or not.
  std::optional<double> number() const;
  bool is(double wanted) const { return number() == wanted; }

  Kind kind = Kind::Constant;
  c10::IValue constant;
  c10::SmallVector<ValueId, 2> values;
};

// A backend's own code for an operator.
struct Kernel {
  std::string_view op;
  c10::KernelFunction function;  // if it has none, the operator's own is the backend's
  bool (*supports)(const Program&, const Node&) = nullptr;  // null for any arguments
  std::string_view any_type;  // the argument whose type `supports` alone judges
  std::string_view backend;
};

struct Node {
  c10::OperatorHandle op;
  std::vector<Argument> arguments;
  std::vector<Argument> results;
  c10::SmallVector<ValueId, 2> written;  // the values that it changes in place
  uint16_t modes = 0;                    // an index into Program::modes
  Traits traits = 0;
  const Kernel* kernel = nullptr;  // null for what the dispatcher finds
  bool implicit = false;           // stands for `.data`, which never reaches the dispatcher
  bool casts_weight = false;       // a cast whose result is assigned to a weight's `.data`
  bool value_guard = false;        // the model saw its answer or sizes, which a replay must get too
  std::exception_ptr error;        // it raised this, and the model went on

  // Whether it has any of these.
  bool is(Traits any) const { return (traits & any) != 0; }
  bool has_effect() const { return is(kEffects) || !written.empty(); }

  // Arguments by their names in the schema. `find` gives null for a name that it lacks.
  size_t index_of(std::string_view name) const;
  const Argument& operator[](std::string_view name) const { return arguments[index_of(name)]; }
  const Argument* find(std::string_view name) const;
};

struct Program {
  std::vector<Value> values;  // the inputs come first
  std::vector<Node> nodes;
  std::vector<Argument> outputs;
  std::vector<Modes> modes;  // the caller's come first
  size_t input_count = 0;
  bool reshapes_in_place = false;
  bool feeds_unknown_code = false;  // which may quantize its outputs
  bool guesses_aliases = false;  // it has a `.data`, whose source may only look like the true one

  const Value& operator[](const Argument& tensor) const { return values.at(tensor.value()); }
  // A result with memory of its own.
  ValueId add_value(Metadata metadata);
  // Adds them if they are new.
  uint16_t index_of(const Modes& wanted);
  // Whether a node has any of these.
  bool has(Traits any) const;
  // What the model was told by its value guards.
  std::string answers() const;
  // Leaves the weights that have a slot to each run, so that it keeps none of them alive.
  void let_go_of_weights();
};

template <class Visit>
void for_each_value(std::span<const Argument> arguments, Visit&& visit) {
  for (const Argument& argument : arguments) {
    for (const ValueId id : argument.values) {
      if (id != kNoValue) visit(id);
    }
  }
}

template <class Test>
bool all_values(std::span<const Argument> arguments, Test&& test) {
  return std::ranges::all_of(arguments, [&](const Argument& argument) {
    return std::ranges::all_of(argument.values,
                               [&](ValueId id) { return id == kNoValue || test(id); });
  });
}

// A Python number that was passed in a tensor's place.
bool is_wrapped_number(const c10::IValue& value);
// A tensor other than such a number, or a list of tensors.
bool holds_tensors(const c10::IValue& value);
// None, a number, a string or a device, or a list of them.
bool is_plain_constant(const c10::IValue& value);
// The int, float or bool in `value`, wrapped or not.
std::optional<guards::Number> number_in(const c10::IValue& value);
// Floats compare by their bits, literal tensors by their bytes and generators by identity.
bool same_constant(const c10::IValue& a, const c10::IValue& b);
// The same elements of the same memory.
bool same_view(const at::Tensor& a, const at::Tensor& b);
// From its first element to its last, so that gaps and overlaps need no care.
at::Tensor span_of(const at::Tensor& tensor);
// Why the tensor cannot be taped, or null.
const char* unsupported_kind(const at::Tensor& tensor);
// "aten::add.Tensor"
std::string name_of(const c10::OperatorHandle& op);
// The reverse. The default namespace is `aten`.
c10::OperatorHandle find_operator(std::string_view name);

// The same operations on the same constants and the same weights, whatever the sizes.
bool same_program(const Program& a, const Program& b);

// The argument as the dispatcher takes it, given the tensor for each value.
template <class TensorOf>
c10::IValue materialize(const Argument& argument, std::span<const at::Generator> generators,
                        TensorOf&& tensor_of) {
  switch (argument.kind) {
    case Argument::Kind::Constant:
      return argument.constant;
    case Argument::Kind::Literal:
      return argument.constant.toTensor().clone();
    case Argument::Kind::Value:
      return tensor_of(argument.values[0]);
    case Argument::Kind::Generator:
      return generators[argument.constant.toInt()];
    case Argument::Kind::ValueList: {
      c10::List<at::Tensor> list;
      for (const ValueId id : argument.values) {
        list.push_back(id == kNoValue ? at::Tensor() : tensor_of(id));
      }
      return list;
    }
    case Argument::Kind::OptionalValueList: {
      c10::List<std::optional<at::Tensor>> list;
      for (const ValueId id : argument.values) {
        list.push_back(id == kNoValue ? std::nullopt : std::optional<at::Tensor>(tensor_of(id)));
      }
      return list;
    }
  }
  return {};
}

// The tensors in a tensor or a list of them, undefined where the list holds None.
c10::SmallVector<at::Tensor, 2> tensors_in(const c10::IValue& value);

}  // namespace polytrace::ir
