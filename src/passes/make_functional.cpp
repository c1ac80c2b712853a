// Turns `x += y` and `silu_(x)` on a private temporary into their pure forms, which can be fused.
#include <numeric>

#include "passes/analysis.h"
#include "passes/passes.h"

namespace polytrace::passes {
namespace {

std::optional<c10::OperatorHandle> pure_twin(const Tape& tape, const Node& node) {
  const c10::OperatorName& name = node.op.operator_name();
  if (node.random || !ir::is_aten(node.op) || !name.name.ends_with('_')) return {};
  // In place, the result has the first argument's type whatever the others would promote it to.
  bool same_type = c10::isFloatingType(tape.values[node.written[0]].dtype);
  ir::for_each_value(node.arguments, [&](ValueId id) {
    same_type = same_type && tape.values[id].dtype == tape.values[node.written[0]].dtype;
  });
  const ir::Modes& modes = tape.modes[node.modes];
  if (!same_type || modes.autocast != decltype(modes.autocast){}) return {};
  for (const char* pure : {"aten::add", "aten::sub", "aten::mul", "aten::div", "aten::silu",
                           "aten::relu", "aten::leaky_relu", "aten::hardtanh", "aten::clamp"}) {
    if (std::string_view(name.name).substr(0, name.name.size() - 1) == pure) {
      return c10::Dispatcher::singleton().findSchema({pure, name.overload_name});
    }
  }
  return {};
}

}  // namespace

int make_functional(Tape& tape) {
  std::vector<ValueId> renamed(tape.values.size());
  std::iota(renamed.begin(), renamed.end(), 0);
  std::vector<bool> has_views(tape.values.size());
  int count = 0;
  for (Node& node : tape.nodes) {
    const ValueId original = node.written.size() == 1 ? node.written[0] : ir::kNoValue;
    redirect(node.arguments, renamed);
    redirect(node.results, renamed);
    for (ValueId& id : node.written) id = renamed[id];
    ir::for_each_value(node.results, [&](ValueId id) {
      ValueId& storage = tape.values[id].storage;
      if (storage == id || id >= std::ssize(renamed)) return;
      if (storage < std::ssize(renamed)) {
        has_views[storage] = true;
        storage = renamed[storage];
      }
    });
    if (original == ir::kNoValue || has_views[original]) continue;
    const ir::Value target = tape.values[original];
    if (target.origin != ir::Value::Origin::Result || target.storage != original ||
        node.written[0] != node.arguments[0].value() || !is_dense(target)) {
      continue;
    }
    if (const auto twin = pure_twin(tape, node)) {
      renamed[original] = add_value(tape, target);
      node.op = *twin;
      node.written.clear();
      node.results = {Argument::of_value(renamed[original])};
      ++count;
    }
  }
  redirect(tape.outputs, renamed);
  return count;
}

}  // namespace polytrace::passes
