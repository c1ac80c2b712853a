#include "ir/verifier.h"

#include <ATen/core/jit_type.h>

#include <algorithm>
#include <stdexcept>

namespace polytrace::ir {
namespace {

bool fits(const Argument& argument, const c10::Argument& formal) {
  const c10::TypePtr& type = formal.type();
  if (argument.kind == Argument::Kind::Value) return c10::TensorType::get()->isSubtypeOf(*type);
  return argument.kind != Argument::Kind::Constant || !argument.constant.isNone() ||
         c10::NoneType::get()->isSubtypeOf(*type);
}

}  // namespace

void verify(const Program& program) {
  std::vector<bool> is_made(program.values.size());
  const auto is_known = [&](ValueId id) { return id >= 0 && id < std::ssize(program.values); };
  const auto is_there = [&](ValueId id) {
    return is_known(id) && (is_made[id] || program.values[id].is_outside());
  };
  for (const Node& node : program.nodes) {
    const auto require = [&](bool holds, const char* fault) {
      if (holds) return;
      throw std::logic_error(c10::str("node ", &node - program.nodes.data(), " of a program, ",
                                      name_of(node.op), ", ", fault));
    };
    const c10::FunctionSchema& schema = node.op.schema();
    require(std::ranges::equal(node.arguments, schema.arguments(), fits) &&
                (node.error || node.results.size() == schema.returns().size()),
            "does not fit its schema");
    require(node.modes < program.modes.size(), "has no modes");
    require(all_values(node.arguments, is_there), "reads a value that is not there yet");
    require(all_values(node.results, is_known), "makes a value that does not exist");
    // An operation may hand back what it was given, and an unknown one whatever it has kept.
    const auto is_handed_back = [&](ValueId id) {
      return node.is(kBarrier) || !all_values(node.arguments, [&](ValueId in) { return in != id; });
    };
    require(
        all_values(node.results, [&](ValueId id) { return !is_made[id] || is_handed_back(id); }),
        "makes a value again");
    for_each_value(node.results, [&](ValueId id) { is_made[id] = true; });
  }
  if (!all_values(program.outputs, is_there))
    throw std::logic_error("a program returns a value that it never makes");
}

}  // namespace polytrace::ir
