#include "replay/capturable.h"

#include <algorithm>
#include <unordered_set>

#include "passes/analysis.h"
#include "rules/shape_rules.h"

namespace polytrace::replay {
namespace {

// An operator without a shape rule may wait for the device, and `as_strided` may read beyond the
// elements that are copied in.
bool only_launches(const ir::Node& node) {
  static const auto known = [] {
    const std::vector<c10::OperatorName> names = rules::operators_with_rules();
    return std::unordered_set(names.begin(), names.end());
  }();
  return passes::is_own_kernel(node) ||
         (known.contains(node.op.operator_name()) && !passes::is(node, "aten::as_strided"));
}

const char* fault_of(const trace::Tape& tape, const ir::Node& node, c10::Device device) {
  constexpr c10::DispatchKeySet kLazy{c10::DispatchKey::Negative, c10::DispatchKey::Conjugate,
                                      c10::DispatchKey::ZeroTensor};
  if (node.random) return "draws random numbers";
  if (node.value_guard) return "reads a mask";
  const char* fault = node.error || !only_launches(node) ? "is not known to allow it" : nullptr;
  // A graph would keep the value that a CPU scalar had when it was captured.
  const auto check = [&](ir::ValueId id) {
    if (tape.values[id].keys.has_any(kLazy)) fault = "uses a lazily negated or conjugated tensor";
    if (tape.values[id].device != device) fault = "uses a tensor on another device";
  };
  ir::for_each_value(node.arguments, check);
  ir::for_each_value(node.results, check);
  return fault;
}

}  // namespace

Capturable find_capturable(const trace::Tape& tape, c10::Device device) {
  using ir::for_each_value;
  using ir::ValueId;
  if (tape.reshapes_in_place) return {"the model reshapes a tensor in place"};
  const auto foreign = std::ranges::find_if(tape.nodes, passes::is_foreign);
  if (foreign != tape.nodes.end()) return {ir::name_of(foreign->op) + " is not one of PyTorch's"};

  // The number of nodes that have run once a value exists.
  std::vector<size_t> made_after(tape.values.size());
  for (size_t index = tape.nodes.size(); index-- > 0;) {
    for_each_value(tape.nodes[index].results, [&](ValueId id) {
      if (tape.values[id].origin == ir::Value::Origin::Result) made_after[id] = index + 1;
    });
  }
  std::vector<bool> is_output(tape.values.size());
  for_each_value(tape.outputs, [&](ValueId id) { is_output[id] = true; });

  Capturable part;
  std::string last_fault = "it has no operations";
  const auto is_earlier = [&](ValueId id) { return made_after[id] <= part.first; };
  for (size_t index = 0; index < tape.nodes.size(); ++index) {
    if (const char* fault = fault_of(tape, tape.nodes[index], device)) {
      last_fault = ir::name_of(tape.nodes[index].op) + " " + fault;
      part.first = index + 1;
    }
  }
  // The graph has only copies of what came earlier.
  for (size_t index = part.first; index < tape.nodes.size(); ++index) {
    const ir::Node& node = tape.nodes[index];
    const auto borrows = [&](ValueId id) { return is_earlier(tape.values[id].storage); };
    bool needs_original = std::ranges::any_of(node.written, borrows);
    for_each_value(node.results,
                   [&](ValueId id) { needs_original |= is_output[id] && borrows(id); });
    if (needs_original) {
      last_fault = ir::name_of(node.op) + " changes or returns memory from outside the graph";
      part.first = index + 1;
    }
  }
  if (2 * part.first >= tape.nodes.size()) return {last_fault};

  std::vector<bool> seen(tape.values.size());
  for (const ir::Node& node : std::span(tape.nodes).subspan(part.first)) {
    for_each_value(node.arguments, [&](ValueId id) {
      if (seen[id] || !is_earlier(id)) return;
      seen[id] = true;
      (tape.values[id].state.defined() ? part.weights : part.arguments).push_back(id);
    });
  }
  for (ValueId id = 0; id < std::ssize(tape.values); ++id) {
    if (is_output[id] && !is_earlier(id)) part.results.push_back(id);
  }
  if (part.results.empty()) return {"its results are ready before the part that could be captured"};
  return part;
}

}  // namespace polytrace::replay
