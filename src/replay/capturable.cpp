#include "replay/capturable.h"

#include <algorithm>

namespace polytrace::replay {
namespace {

const char* fault_of(const ir::Program& program, const ir::Node& node, c10::Device device) {
  if (node.is(ir::kBarrier | ir::kCommunicates)) return "is not one of PyTorch's";
  if (node.is(ir::kDraws)) return "draws random numbers";
  if (node.value_guard) return "reads a tensor's values";
  const char* fault =
      node.error || !node.is(ir::kCapturable) ? "is not known to allow it" : nullptr;
  // A graph would keep the value that a CPU scalar had when it was captured.
  const auto check = [&](ir::ValueId id) {
    if (program.values[id].is_lazy()) fault = "uses a lazily negated or conjugated tensor";
    if (program.values[id].device != device) fault = "uses a tensor on another device";
  };
  ir::for_each_value(node.arguments, check);
  ir::for_each_value(node.results, check);
  return fault;
}

}  // namespace

Capturable find_capturable(const ir::Program& program, c10::Device device) {
  using ir::for_each_value;
  using ir::ValueId;
  if (program.reshapes_in_place) return {"the model reshapes a tensor in place"};

  // The number of nodes that have run once a value exists.
  std::vector<size_t> made_after(program.values.size());
  for (size_t index = program.nodes.size(); index-- > 0;) {
    for_each_value(program.nodes[index].results, [&](ValueId id) {
      if (program.values[id].origin == ir::Value::Origin::Result) made_after[id] = index + 1;
    });
  }
  std::vector<bool> is_output(program.values.size());
  for_each_value(program.outputs, [&](ValueId id) { is_output[id] = true; });

  Capturable part;
  std::string last_fault = "it has no operations";
  const auto is_earlier = [&](ValueId id) { return made_after[id] <= part.first; };
  for (size_t index = 0; index < program.nodes.size(); ++index) {
    if (const char* fault = fault_of(program, program.nodes[index], device)) {
      last_fault = ir::name_of(program.nodes[index].op) + " " + fault;
      part.first = index + 1;
    }
  }
  // The graph has only copies of what came earlier.
  for (size_t index = part.first; index < program.nodes.size(); ++index) {
    const ir::Node& node = program.nodes[index];
    const auto borrows = [&](ValueId id) { return is_earlier(program.values[id].storage); };
    bool needs_original = std::ranges::any_of(node.written, borrows);
    for_each_value(node.results,
                   [&](ValueId id) { needs_original |= is_output[id] && borrows(id); });
    if (needs_original) {
      last_fault = ir::name_of(node.op) + " changes or returns memory from outside the graph";
      part.first = index + 1;
    }
  }
  if (2 * part.first >= program.nodes.size()) return {last_fault};

  std::vector<bool> seen(program.values.size());
  for (const ir::Node& node : std::span(program.nodes).subspan(part.first)) {
    for_each_value(node.arguments, [&](ValueId id) {
      if (seen[id] || !is_earlier(id)) return;
      seen[id] = true;
      const bool is_weight = program.values[id].origin == ir::Value::Origin::State;
      (is_weight ? part.weights : part.arguments).push_back(id);
    });
  }
  for (ValueId id = 0; id < std::ssize(program.values); ++id) {
    if (is_output[id] && !is_earlier(id)) part.results.push_back(id);
  }
  if (part.results.empty()) return {"its results are ready before the part that could be captured"};
  return part;
}

}  // namespace polytrace::replay
