// Has a sharded layer's ranks compare what its input is made from, so that the norm, SiLU,
// upsampling or padding in between can still be folded away. See distributed/agreement.cpp.
#include <algorithm>
#include <array>

#include "passes/analysis.h"
#include "passes/passes.h"

namespace polytrace::passes {
namespace {

enum : uint8_t { kComparedInputs = 0, kComparedSteps = 2 };

constexpr auto kDeferrable = std::to_array<std::string_view>(
    {"aten::group_norm", "aten::silu", "aten::upsample_nearest2d", "aten::upsample_nearest2d.vec",
     "aten::pad", "aten::constant_pad_nd"});

bool can_run_later(const Analysis& analysis, const Node* step, const Node& comparison) {
  if (std::ranges::none_of(kDeferrable, [&](auto name) { return is(step, name); })) return false;
  const auto is_unchanging = [&](const Argument& argument) {
    return argument.kind == Argument::Kind::Constant ||
           (argument.kind == Argument::Kind::Value && analysis.is_stable(argument.value()));
  };
  return step->modes == comparison.modes && is_unchanging(step->results[0]) &&
         step->arguments[0].kind == Argument::Kind::Value &&
         std::ranges::all_of(step->arguments, is_unchanging);
}

void defer(const Node& step, Node& comparison) {
  c10::impl::GenericList constants(c10::AnyType::get());
  std::vector<int64_t> positions;
  c10::SmallVector<ValueId, 2> inputs;
  for (const Argument& argument : step.arguments) {
    if (argument.kind == Argument::Kind::Value) {
      if (!constants.empty()) positions.push_back(static_cast<int64_t>(constants.size()));
      inputs.push_back(argument.value());
    }
    constants.push_back(argument.constant);
  }
  auto& later_inputs = comparison.arguments[kComparedInputs].values;
  inputs.append(later_inputs.begin() + 1, later_inputs.end());
  later_inputs = std::move(inputs);

  c10::IValue& steps = comparison.arguments[kComparedSteps].constant;
  if (steps.isNone()) steps = c10::impl::GenericList(c10::AnyType::get());
  const c10::OperatorName& name = step.op.operator_name();
  const c10::impl::GenericList list = steps.toList();
  list.insert(list.begin(),
              c10::ivalue::Tuple::create(name.name, name.overload_name, constants, positions));
}

}  // namespace

int defer_compared_inputs(Tape& tape) {
  const Analysis analysis(tape);
  std::vector<const Node*> producers(tape.values.size());
  int count = 0;
  for (Node& node : tape.nodes) {
    ir::for_each_value(node.results, [&](ValueId id) { producers[id] = &node; });
    if (!is(node, "polytrace::compare_ranks")) continue;
    const auto& inputs = node.arguments[kComparedInputs].values;
    while (!inputs.empty() && can_run_later(analysis, producers[inputs[0]], node)) {
      defer(*producers[inputs[0]], node);
      ++count;
    }
  }
  return count;
}

}  // namespace polytrace::passes
