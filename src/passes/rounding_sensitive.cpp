#include "passes/passes.h"
#include "passes/rewrite.h"

namespace polytrace::passes {
namespace {

// Quantization that is simulated in floats.
bool rounds(const Node& node) {
  const std::string& name = node.op.operator_name().name;
  return name.starts_with("aten::round") || name.find("fake_quantize") != std::string::npos;
}

}  // namespace

std::vector<bool> find_rounding_sensitive(const Program& program) {
  std::vector<bool> sensitive(program.values.size());
  const auto mark = [&](ValueId id) { sensitive[id] = true; };
  for (auto node = program.nodes.rbegin(); node != program.nodes.rend(); ++node) {
    const bool is_harmless = all_values(node->results, [&](ValueId id) {
      const Value& value = program.values[id];
      const bool passes_on = sensitive[id] && (value.storage != id || node->is(kElementwise));
      return !passes_on && !c10::isIntegralType(value.dtype, /*includeBool=*/true);
    });
    if (!is_harmless || node->is(kSteep)) {
      // A view takes nothing but sizes from its other arguments.
      for_each_value(std::span(node->arguments).first(node->is(kView) ? 1 : node->arguments.size()),
                     mark);
    } else if (node->is(kSteepInDivisor)) {
      for_each_value(std::span(node->arguments).subspan(1), mark);
    }
  }
  return sensitive;
}

bool quantizes_activations(const Program& program) {
  enum Stage : uint8_t { kOther, kInput, kComputed, kQuantized };
  std::vector<Stage> stages(program.values.size());
  for (size_t id = 0; id < stages.size(); ++id) {
    const Value& value = program.values[id];
    if (value.origin == Value::Origin::Input && at::isFloatingType(value.dtype))
      stages[id] = kInput;
  }
  for (const Node& node : program.nodes) {
    Stage stage = kOther;
    for_each_value(node.arguments, [&](ValueId id) { stage = std::max(stage, stages[id]); });
    if (stage == kInput && !node.is(kElementwise | kView)) stage = kComputed;
    const bool goes_on = !all_values(node.results, [&](ValueId id) {
      const c10::ScalarType type = program.values[id].dtype;
      const bool is_narrow = c10::elementSize(type) == 1 || (stage == kComputed && rounds(node));
      stages[id] = type == at::kBool                 ? kOther
                   : is_narrow && stage >= kComputed ? kQuantized
                                                     : stage;
      return is_narrow || stage != kQuantized;
    });
    if (goes_on) return true;
  }
  return false;
}

}  // namespace polytrace::passes
