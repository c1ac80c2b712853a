// A graph and the guards under which a model takes that path.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "graph/graph.h"
#include "guards/guard_set.h"

namespace polytrace::graph {

// What real runs have shown of operations' results. Only whoever learned them reads the bytes.
using Precedents = std::map<uint64_t, std::string>;

struct Specialization {
  std::string model;  // "UNet2DConditionModel.forward"
  std::string torch_version;
  std::vector<std::string> input_names;
  std::vector<int64_t> example_sizes;  // those of the recorded call, one for each symbol
  std::vector<guards::Guard> guards;
  std::shared_ptr<const Graph> graph;
  uint64_t graph_hash = 0;
  uint64_t reordered_from = 0;  // the hash of a graph that differs only in its inputs' order, or 0
  Precedents precedents;        // no part of its id
};

// Names the model, PyTorch's version, the graph and the guards' conditions, whatever the example
// was.
uint64_t id_of(const Specialization& specialization);

// The same for all that are alternatives of each other: one graph, under other guards or with its
// inputs in another order. It groups them for people, and never decides what runs.
uint64_t graph_name(const Specialization& specialization);

// Whether the two have the same inputs, by name, in different orders.
bool is_reordered(const Specialization& a, const Specialization& b);

// Whether the two are alternatives of each other. Reads the graphs only if `is_reordered`.
bool share_graph(const Specialization& a, const Specialization& b);

// "sample.size(0)", "sample.size(1)", ...
std::vector<std::string> symbol_names(const Specialization& specialization);

// "sample=2x4x64x64, timestep=scalar", for `sizes` in the order of the symbols.
std::string describe_sizes(const Specialization& specialization, std::span<const int64_t> sizes);

}  // namespace polytrace::graph
