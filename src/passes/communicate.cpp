// Rewrites of a sharded model's exchanges. What is sent stays the same, and so does its order.
#include "passes/rewrite.h"

namespace polytrace::passes {
namespace {

bool recognize_gather(Match& match, const Context& /*context*/) {
  Node gather = make_node("polytrace::all_gather_and_add", {});
  std::ranges::copy(match.root().arguments, gather.arguments.begin());
  return match.replace_with(std::move(gather));
}

// The ranks compare what a layer's input is made from, so that the step in between can still be
// folded away. distributed/agreement.cpp has the form of a step.
bool compare_earlier(Match& match, const Context& /*context*/) {
  static const Pattern kFoldable =
      op("group_norm silu upsample_nearest2d upsample_nearest2d.vec constant_pad_nd");
  const Node& comparison = match.root();
  const auto& later = comparison["inputs"].values;
  const Node* step =
      later.empty() ? nullptr : match.editor().producer(Argument::of_value(later[0]));
  if (step == nullptr || !kFoldable.admits(*step)) return false;

  Argument inputs{Argument::Kind::ValueList};
  c10::impl::GenericList constants(c10::AnyType::get());
  std::vector<int64_t> positions;
  for (const Argument& argument : step->arguments) {
    if (argument.value() != kNoValue) {
      if (!constants.empty()) positions.push_back(static_cast<int64_t>(constants.size()));
      inputs.values.push_back(argument.value());
    }
    constants.push_back(argument.constant);
  }
  inputs.values.append(later.begin() + 1, later.end());

  const c10::OperatorName& name = step->op.operator_name();
  c10::impl::GenericList steps(c10::AnyType::get());
  steps.push_back(c10::ivalue::Tuple::create(name.name, name.overload_name, constants, positions));
  if (!comparison["steps"].is_none()) steps.append(comparison["steps"].constant.toList().copy());
  match.edit().repeated.push_back(step);
  return match.replace_with(with(comparison, {{"inputs", inputs}, {"steps", steps}}));
}

}  // namespace

Rewrites communicating() {
  return {
      {"recognize_gather", op("polytrace::all_gather"), recognize_gather},
      {"compare_earlier", op("polytrace::compare_ranks"), compare_earlier, Scope::Anywhere},
  };
}

}  // namespace polytrace::passes
