// Calls to try each shape rule on, written over symbolic sizes.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "guards/expr.h"

namespace polytrace::rules::testing {

inline constexpr int kSymbols = 6;

enum class Holds : uint8_t { Floats, Indices, Mask, Complex, Nothing };

struct TensorSpec {
  TensorSpec(std::initializer_list<guards::Expr> shape) : shape(shape) {}
  TensorSpec(Holds holds, std::vector<guards::Expr> shape)
      : shape(std::move(shape)), holds(holds) {}

  std::vector<guards::Expr> shape;
  Holds holds = Holds::Floats;
};

// An argument that is not a tensor: a number, a list of numbers or text.
struct Option {
  Option(guards::Expr number) : numbers{std::move(number)} {}
  Option(int number) : numbers{number} {}
  Option(std::initializer_list<guards::Expr> numbers) : numbers(numbers) {}
  Option(const char* text) : text(text) {}
  explicit Option(std::vector<guards::Expr> numbers) : numbers(std::move(numbers)) {}

  std::vector<guards::Expr> numbers;
  std::string text;
};

enum class Expect : uint8_t { NoGuards, Guards, NoShapes };

struct Case {
  std::string operators;            // Separated by spaces.
  std::vector<TensorSpec> tensors;  // Handed to each operator's tensor arguments in order.
  // By name, for the operators that have such an argument. The rest get their defaults.
  std::map<std::string, Option> options = {};
  Expect expect = Expect::NoGuards;
};

std::vector<Case> cases();

// For an operator that works element by element and so needs no case of its own.
Case pointwise_case(const std::string& name, Holds holds);

}  // namespace polytrace::rules::testing
