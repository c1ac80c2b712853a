#include "runtime/plans.h"

#include <algorithm>

#include "graph/hasher.h"

namespace polytrace::runtime {
namespace {

uint64_t hash_of_sizes(const ir::Program& program) {
  graph::Hasher hasher;
  for (const ir::Value& value : program.values) hasher.add(value.element_count());
  return hasher.digest();
}

bool is_identical(const ir::Program& a, const ir::Program& b) {
  const auto same_value = [](const ir::Value& x, const ir::Value& y) {
    return static_cast<const ir::Metadata&>(x) == y && x.storage == y.storage;
  };
  return a.modes == b.modes && a.feeds_unknown_code == b.feeds_unknown_code &&
         std::ranges::equal(a.values, b.values, same_value) && same_program(a, b);
}

// Such as a weight or a generator, which must not outlive the state that has it.
bool holds_state(const ir::Program& program) {
  const auto has_generator = [](const ir::Node& node) {
    return std::ranges::any_of(node.arguments, &c10::IValue::isGenerator, &ir::Argument::constant);
  };
  return std::ranges::any_of(program.values, &at::Tensor::defined, &ir::Value::state) ||
         std::ranges::any_of(program.nodes, has_generator);
}

}  // namespace

std::shared_ptr<Plans::Known> Plans::entry_for(const ir::Program& program) {
  const uint64_t key = hash_of_sizes(program);
  Discarded discarded;
  const std::scoped_lock lock(mutex_);
  auto known = known_.find(key);
  if (known && is_identical(known->program, program)) return known;
  known = std::make_shared<Known>(program);
  known_.put(key, known, discarded);
  return known;
}

std::shared_ptr<const replay::Executable> Plans::for_binding(const ir::Program& tape) {
  return executor.with_capture(
      *(holds_state(tape) ? executor.compile(tape) : for_segment(tape, /*may_capture=*/false)));
}

std::shared_ptr<const replay::Executable> Plans::for_segment(const ir::Program& segment,
                                                             bool may_capture) {
  const auto known = entry_for(segment);
  const std::scoped_lock lock(known->mutex);
  if (!known->executable) return known->executable = executor.compile(known->program);
  if (!may_capture) return known->executable;
  if (!known->captured) known->captured = executor.with_capture(*known->executable);
  return known->captured;
}

}  // namespace polytrace::runtime
