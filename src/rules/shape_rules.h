// The symbolic sizes of an operation's results.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <span>
#include <vector>

#include "guards/guard_set.h"

namespace polytrace::rules {

using Shape = std::vector<guards::Expr>;

struct SymbolicTensor {
  Shape shape;
  c10::ScalarType dtype;
};

// One argument of an operation, in the schema's order, defaults included.
struct SymbolicArgument {
  // What the real run passed, with plain numbers. None for tensors and lists of tensors.
  c10::IValue value;
  // One entry for an int, float, bool or Scalar, and one for each element of a list of them.
  std::vector<guards::Expr> numbers;
  // One entry for a tensor, and one for each element of a list, empty where it holds None.
  // A Python number passed in a tensor's place has rank 0.
  std::vector<std::optional<SymbolicTensor>> tensors;
};

// One shape for each tensor that the operation returns, lists flattened. Whatever the formula
// depends on is guarded. Empty when there is no rule, or when the sizes may depend on values.
std::optional<std::vector<Shape>> result_shapes(const c10::FunctionSchema& schema,
                                                std::span<const SymbolicArgument> arguments,
                                                guards::GuardSet& guards);

bool has_rule(const c10::FunctionSchema& schema);

// Every operator that has a rule. This PyTorch may lack some of them.
std::vector<c10::OperatorName> operators_with_rules();

}  // namespace polytrace::rules
