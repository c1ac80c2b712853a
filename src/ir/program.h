// The operations, constants, sizes and strides of one real run.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/DimVector.h>

#include <exception>
#include <optional>
#include <span>
#include <vector>

#include "guards/expr.h"
#include "ir/modes.h"

namespace polytrace::ir {

using ValueId = int32_t;
inline constexpr ValueId kNoValue = -1;

using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

// What a call is given, each tensor once.
struct Inputs {
  std::vector<at::Tensor> tensors;
  std::vector<at::Generator> generators;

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
};

struct Value : Metadata {
  enum class Origin : uint8_t { Input, State, Result };

  Origin origin = Origin::Result;
  ValueId storage = kNoValue;  // the first value that lived in the same memory
  at::Tensor state;            // the model's own tensor, never a copy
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
  ValueId value() const { return kind == Kind::Value ? values[0] : kNoValue; }

  Kind kind = Kind::Constant;
  c10::IValue constant;
  c10::SmallVector<ValueId, 2> values;
};

struct Node {
  c10::OperatorHandle op;
  std::vector<Argument> arguments;
  std::vector<Argument> results;
  c10::SmallVector<ValueId, 2> written;  // the values that it changes in place
  uint16_t modes = 0;                    // an index into Program::modes
  bool random = false;
  bool implicit = false;      // stands for `.data`, which never reaches the dispatcher
  bool casts_weight = false;  // a cast whose result is assigned to a weight's `.data`
  bool value_guard = false;   // the model branched on its answer, which a replay must get too
  std::exception_ptr error;   // it raised this, and the model went on

  bool has_effect() const { return random || !written.empty(); }
};

struct Program {
  std::vector<Value> values;  // the inputs come first
  std::vector<Node> nodes;
  std::vector<Argument> outputs;
  std::vector<Modes> modes;  // the caller's come first
  size_t input_count = 0;
  bool reshapes_in_place = false;

  // What the model was told about its masks, a character for each question.
  std::string answers() const;
};

template <class Visit>
void for_each_value(std::span<const Argument> arguments, Visit&& visit) {
  for (const Argument& argument : arguments) {
    for (const ValueId id : argument.values) {
      if (id != kNoValue) visit(id);
    }
  }
}

// A Python number that was passed in a tensor's place.
bool is_wrapped_number(const c10::IValue& value);
// The int, float or bool in `value`, wrapped or not.
std::optional<guards::Number> number_in(const c10::IValue& value);
// Floats compare by their bits, literal tensors by their bytes and generators by identity.
bool same_constant(const c10::IValue& a, const c10::IValue& b);
// The same elements of the same memory.
bool same_view(const at::Tensor& a, const at::Tensor& b);
// Why the tensor cannot be taped, or null.
const char* unsupported_kind(const at::Tensor& tensor);
// "aten::add.Tensor"
std::string name_of(const c10::OperatorHandle& op);
inline bool is_aten(const c10::OperatorHandle& op) {
  return op.operator_name().name.starts_with("aten::");
}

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
