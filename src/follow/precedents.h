// Foresees an operation's results without running it.
//
// The shape rules give their sizes. Their types and strides are those that a real run gave to an
// operation of the same kind: the same operator, modes and constants, on tensors of the same types
// whose dimensions lie in memory in the same order. So nothing here knows PyTorch's own choices,
// which differ between devices and releases.
#pragma once

#include <optional>
#include <vector>

#include "graph/specialization.h"
#include "ir/program.h"

namespace polytrace::follow {

using graph::Precedents;
using Sizes = std::vector<c10::DimVector>;

struct Prediction {
  enum class Kind : uint8_t {
    Unsure,  // also of whether it would raise or warn
    Unprecedented,
    FirstArgument,  // which `to` and operations in place return
    New,
  };

  Kind kind = Kind::Unsure;
  c10::SmallVector<ir::Metadata, 1> results;  // each in memory of its own, without dispatch keys
};

// Adds those of a tape. An operation whose kind has turned out in two ways is never predicted.
void learn(const ir::Program& tape, c10::function_ref<bool(c10::Device)> is_worthwhile,
           Precedents& precedents);

// Whether a tape that was learned from had this operator, for one that is given tensors.
bool has_been_met(const ir::Program& program, const ir::Node& node, const Precedents& precedents);

// Empty if there is no rule, the rule refuses the arguments, or a result would be empty.
std::optional<Sizes> result_sizes(const ir::Program& program, const ir::Node& node);

// For a node without results.
Prediction predict(const ir::Program& program, const ir::Node& node, const Precedents& precedents);

}  // namespace polytrace::follow
