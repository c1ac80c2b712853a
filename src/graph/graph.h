// A model's operations as plain data: no tensors, no weights and no libtorch.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "guards/expr.h"

namespace polytrace::graph {

struct Operand {
  enum class Kind : uint8_t {
    None,
    Value,      // the tensor numbered `index`
    Number,     // `number`, which may depend on the input sizes
    Slot,       // any number: each binding brings its own
    Literal,    // any tensor built from plain numbers
    Generator,  // the call's generator numbered `index`, or the model's own if that is -1
    Text,       // a string, or a constant such as a device, printed
    List,       // `items`
  };

  Kind kind = Kind::None;
  int32_t index = 0;
  guards::Expr number;
  std::string text;
  std::vector<Operand> items;
};

struct Operation {
  std::string name;  // "aten::add.Tensor"
  std::vector<Operand> operands;
  std::vector<Operand> results;
  std::string modes;  // empty unless the model changed autocast or the like around it
  bool raises = false;
};

struct TensorType {
  std::string dtype;
  std::string device;
  int32_t rank = 0;

  bool operator==(const TensorType&) const = default;
};

// A tensor of the model's state, which a binding supplies.
struct Weight {
  int32_t value = 0;
  TensorType type;

  bool operator==(const Weight&) const = default;
};

// Inputs are values 0, 1, ..., and their sizes, in order, are symbols 0, 1, ...
struct Graph {
  std::vector<TensorType> inputs;
  std::vector<Weight> weights;
  std::vector<Operation> operations;
  std::vector<Operand> outputs;
  std::string result_structure;  // how the outputs nest, as the calling language writes it
};

// The graph's name: an xxHash of all of it, the same in every process.
uint64_t hash(const Graph& graph);

// Where `concrete`, a graph of plain numbers, departs from `general` at `sizes`; empty if nowhere.
std::optional<std::string> find_difference(const Graph& general, std::span<const int64_t> sizes,
                                           const Graph& concrete);

}  // namespace polytrace::graph
