#include "passes/rewrite.h"

namespace polytrace::passes {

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
      for_each_value(node->arguments, mark);
    } else if (node->is(kSteepInDivisor)) {
      for_each_value(std::span(node->arguments).subspan(1), mark);
    }
  }
  return sensitive;
}

}  // namespace polytrace::passes
