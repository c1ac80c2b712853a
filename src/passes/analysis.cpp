#include "passes/analysis.h"

#include <algorithm>

#include "rules/shape_rules.h"
#include "trace/proxy.h"

namespace polytrace::passes {

using ir::for_each_value;
using Origin = ir::Value::Origin;

Analysis::Analysis(Tape& tape)
    : tape_(tape),
      uses_(tape.values.size()),
      producer_(tape.values.size(), -1),
      written_(tape.values.size()),
      fixed_(tape.values.size()),
      dropped_(tape.nodes.size()) {
  const auto storage = [&](ValueId id) { return tape.values[id].storage; };
  const auto is_outside = [&](ValueId id) { return tape.values[id].origin != Origin::Result; };
  const auto fix = [&](ValueId id) { fixed_[storage(id)] = true; };

  bool writes_outside = false;
  for (const Node& node : tape.nodes) {
    for (const ValueId id : node.written) {
      written_[storage(id)] = true;
      fix(id);
      writes_outside |= is_outside(storage(id));
    }
  }
  // Arguments and weights may overlap in ways that the tape does not show.
  for (ValueId id = 0; id < std::ssize(tape.values); ++id) {
    if (is_outside(id) && writes_outside) written_[storage(id)] = true;
  }
  for_each_value(tape.outputs, [&](ValueId id) {
    ++uses_[id];
    fix(id);
  });
  for (int index = static_cast<int>(tape.nodes.size()) - 1; index >= 0; --index) {
    const Node& node = tape.nodes[index];
    bool needs_layout = !is_own_kernel(node) && !rules::ignores_layout(node.op.schema());
    for_each_value(node.results, [&](ValueId id) {
      producer_[id] = index;
      // A copy cannot give back strides with gaps or overlaps, so its arguments have to.
      needs_layout |= storage(id) == id && fixed_[id] && !is_dense(tape.values[id]);
    });
    for_each_value(node.arguments, [&](ValueId id) {
      ++uses_[id];
      if (needs_layout) fix(id);
    });
  }
}

Node* Analysis::absorbable(const Argument& argument, const Node& consumer) const {
  const ValueId id = argument.value();
  if (id == ir::kNoValue || uses_[id] != 1 || producer_[id] < 0 || keeps_layout(id)) {
    return nullptr;
  }
  Node& producer = tape_.nodes[producer_[id]];
  bool stable = true;
  for_each_value(producer.arguments, [&](ValueId input) { stable = stable && is_stable(input); });
  return stable && !producer.has_effect() && producer.modes == consumer.modes ? &producer : nullptr;
}

int Analysis::sweep() {
  size_t kept = 0;
  for (size_t index = 0; index < tape_.nodes.size(); ++index) {
    if (dropped_[index]) continue;
    if (kept != index) tape_.nodes[kept] = std::move(tape_.nodes[index]);
    ++kept;
  }
  tape_.nodes.erase(tape_.nodes.begin() + static_cast<ptrdiff_t>(kept), tape_.nodes.end());
  return static_cast<int>(dropped_.size() - kept);
}

bool is(const Node& node, std::string_view name) {
  const c10::OperatorName& own = node.op.operator_name();
  if (own.overload_name.empty()) return name == own.name;
  return name.size() == own.name.size() + 1 + own.overload_name.size() &&
         name.starts_with(own.name) && name[own.name.size()] == '.' &&
         name.ends_with(own.overload_name);
}

bool is(const Node* node, std::string_view name) { return node != nullptr && is(*node, name); }

bool is_own_kernel(const Node& node) {
  return node.op.operator_name().name.starts_with("polytrace::");
}

bool is_foreign(const Node& node) { return node.random && !ir::is_aten(node.op); }

bool is_dense(const ir::Metadata& metadata) {
  return trace::LayoutRead{0, trace::LayoutRead::Question::IsDense, {}, true}.holds_for(metadata);
}

bool suits_own_kernels(const Tape& tape, const Node& node) {
  constexpr c10::DispatchKeySet kLazy{c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor};
  bool suits = true;
  const auto check = [&](ValueId id) {
    const ir::Value& value = tape.values[id];
    suits = suits && value.dtype == at::kFloat && value.device.is_cpu() &&
            !value.keys.has_any(kLazy) && c10::multiply_integers(value.sizes) > 0;
  };
  for_each_value(node.arguments, check);
  for_each_value(node.results, check);
  return suits;
}

bool is_number(const Argument& argument, double number) {
  if (argument.kind != Argument::Kind::Constant) return false;
  const auto held = ir::number_in(argument.constant);
  return held &&
         std::visit([&](auto value) { return static_cast<double>(value) == number; }, *held);
}

bool is_none(const Argument& argument) {
  return argument.kind == Argument::Kind::Constant &&
         (argument.constant.isNone() ||
          (argument.constant.isTensor() && !argument.constant.toTensor().defined()));
}

c10::OperatorHandle find_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

ValueId add_value(Tape& tape, const ir::Metadata& model) {
  const auto id = static_cast<ValueId>(tape.values.size());
  tape.values.push_back({model, Origin::Result, id, {}});
  return id;
}

void redirect(std::span<Argument> arguments, std::span<const ValueId> target) {
  for (Argument& argument : arguments) {
    for (ValueId& id : argument.values) {
      if (id != ir::kNoValue) id = target[id];
    }
  }
}

}  // namespace polytrace::passes
