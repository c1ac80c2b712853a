#include <numeric>

#include "passes/rewrite.h"

namespace polytrace::passes {
namespace {

std::optional<c10::OperatorHandle> pure_twin(const Program& program, const Node& node) {
  const c10::OperatorName& name = node.op.operator_name();
  if (node.is(kEffects) || !name.name.ends_with('_')) return {};
  // In place, the result has the first argument's type whatever the others would promote it to.
  bool same_type = c10::isFloatingType(program.values[node.written[0]].dtype);
  for_each_value(node.arguments, [&](ValueId id) {
    same_type = same_type && program.values[id].dtype == program.values[node.written[0]].dtype;
  });
  const Modes& modes = program.modes[node.modes];
  if (!same_type || modes.autocast != decltype(modes.autocast){}) return {};
  for (const char* pure : {"aten::add", "aten::sub", "aten::mul", "aten::div", "aten::silu",
                           "aten::relu", "aten::leaky_relu", "aten::hardtanh", "aten::clamp"}) {
    if (std::string_view(name.name).substr(0, name.name.size() - 1) == pure) {
      return c10::Dispatcher::singleton().findSchema({pure, name.overload_name});
    }
  }
  return {};
}

// Sends every use of value `i` to `target[i]`.
void redirect(std::span<Argument> arguments, std::span<const ValueId> target) {
  for (Argument& argument : arguments) {
    for (ValueId& id : argument.values) {
      if (id != kNoValue) id = target[id];
    }
  }
}

}  // namespace

int make_functional(Program& program) {
  std::vector<ValueId> renamed(program.values.size());
  std::iota(renamed.begin(), renamed.end(), 0);
  std::vector<bool> is_shared(program.values.size());
  std::vector<ValueId> first_of = renamed;  // the taped value that each one renames
  std::vector<uint16_t> made_under(
      program.values.size());  // the modes, which decide a tensor's kind
  int count = 0;
  for (Node& node : program.nodes) {
    const ValueId original = node.written.size() == 1 ? node.written[0] : kNoValue;
    redirect(node.arguments, renamed);
    redirect(node.results, renamed);
    for (ValueId& id : node.written) id = renamed[id];
    for_each_value(node.results, [&](ValueId id) {
      ValueId& storage = program.values[id].storage;
      if (node.written.empty()) made_under[first_of[id]] = node.modes;
      if (storage == id || id >= std::ssize(renamed)) return;
      if (storage < std::ssize(renamed)) {
        is_shared[storage] = true;
        storage = renamed[storage];
      }
    });
    // An unknown operator may keep hold of what it takes or makes.
    if (node.is(kBarrier)) {
      const auto share = [&](ValueId id) { is_shared[first_of[id]] = true; };
      for_each_value(node.arguments, share);
      for_each_value(node.results, share);
    }
    if (original == kNoValue || is_shared[original] || made_under[original] != node.modes) continue;
    const Value target = program.values[original];
    if (target.is_outside() || target.storage != original ||
        node.written[0] != node.arguments[0].value() || !target.is_dense()) {
      continue;
    }
    if (const auto twin = pure_twin(program, node)) {
      renamed[original] = program.add_value(target);
      first_of.push_back(original);
      node.op = *twin;
      node.written.clear();
      node.traits = traits_of(program, node);
      node.results = {Argument::of_value(renamed[original])};
      ++count;
    }
  }
  redirect(program.outputs, renamed);
  return count;
}

}  // namespace polytrace::passes
