// What a pass without data adds to a tape: its guards, and which numbers follow the sizes.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "trace/proxy.h"
#include "trace/tape.h"

namespace polytrace::trace {

// One number on the tape that was computed from the sizes.
struct SizeUse {
  size_t node;  // one past the last node stands for the outputs
  size_t argument;
  size_t element;  // within a list
  guards::Expr expr;

  bool operator==(const SizeUse&) const = default;
};

struct Generalization {
  std::vector<guards::Guard> guards;
  std::vector<SizeUse> size_uses;
  std::vector<Shape> shapes;  // one for each value
  std::vector<LayoutRead> layout_reads;
  bool read_strides = false;
};

// Numbers that are computed with, as opposed to those that choose a size, a dimension or a mode.
// A schema's `float` may do either, as a scale factor does.
bool is_arithmetic(const c10::Argument& formal, bool with_floats);

// The tape with the numbers that a run at `sizes` would use. Its values keep their old metadata.
Tape instantiate(const Tape& tape, const Generalization& general, std::span<const int64_t> sizes);

// Whether a real run at `sizes` had the shapes and layouts that the guards were derived from.
bool matches_prediction(const Tape& run, const Generalization& general,
                        std::span<const int64_t> sizes);

// Whether the inputs of `run` answer the questions about their layouts as the generalized ones did.
bool has_same_input_layouts(const Tape& run, const Generalization& general);

// The tape as plain data, with every number as it was.
graph::Graph concrete_graph(const Tape& tape, std::string result_structure);

// The same, with expressions for the numbers that follow the sizes and slots for other scalars.
graph::Graph general_graph(const Tape& tape, const Generalization& general, graph::Graph concrete);

}  // namespace polytrace::trace
