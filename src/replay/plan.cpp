#include "replay/plan.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "backends/cpu/arena.h"

namespace polytrace::replay {
namespace {

using ir::for_each_value;
using ir::Node;
using ir::ValueId;
using Origin = ir::Value::Origin;

using Clock = std::chrono::steady_clock;
constexpr std::chrono::milliseconds kTimeBetweenInterrupts{20};

void dispatch(const Node& node, torch::jit::Stack& stack, trace::Interceptor* interceptor) {
  if (interceptor != nullptr) return interceptor->on_operation(node.op, stack);
  if (node.kernel == nullptr || !node.kernel->function.isValid()) return node.op.callBoxed(stack);
  RECORD_FUNCTION(node.op.operator_name().name.c_str(),
                  c10::ArrayRef<const c10::IValue>(stack.data(), stack.size()));
  // Its tensors all have the type that autocast, if any, has chosen.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  node.kernel->function.callBoxed(node.op, {}, &stack);
}

void expect_error(const Node& node, torch::jit::Stack& stack, trace::Interceptor* interceptor) {
  try {
    dispatch(node, stack, interceptor);
  } catch (const c10::Error&) {
    return;
  }
  throw Diverged(ir::name_of(node.op) + " no longer raises");
}

bool gives_same_answer(const ir::Program& program, const Node& node,
                       const torch::jit::Stack& results) {
  const auto has_sizes = [&](const at::Tensor& tensor, ValueId id) {
    return tensor.sizes().equals(program.values[id].sizes);
  };
  return std::ranges::equal(
      results, node.results, [&](const c10::IValue& got, const ir::Argument& taped) {
        return taped.kind == ir::Argument::Kind::Constant
                   ? ir::same_constant(got, taped.constant)
                   : std::ranges::equal(ir::tensors_in(got), taped.values, has_sizes);
      });
}

}  // namespace

Plan::Plan(ir::Program program)
    : program_(std::move(program)),
      released_after_(program_.nodes.size()),
      makes_parameters_(std::ranges::any_of(program_.nodes, &Node::casts_weight)) {
  for (const ir::Value& value : program_.values) {
    if (value.dtype == at::kBFloat16 || (value.dtype == at::kHalf && coarsest_type_ == at::kFloat))
      coarsest_type_ = value.dtype;
  }
  std::vector<bool> needed_later(program_.values.size());
  for_each_value(program_.outputs, [&](ValueId id) { needed_later[id] = true; });
  for (size_t index = program_.nodes.size(); index-- > 0;) {
    const auto release = [&](ValueId id) {
      if (!needed_later[id] && program_.values[id].origin == Origin::Result) {
        released_after_[index].push_back(id);
      }
      needed_later[id] = true;
    };
    for_each_value(program_.nodes[index].results, release);
    for_each_value(program_.nodes[index].arguments, release);
  }
}

std::vector<c10::IValue> Plan::run(const Run& run) const {
  Registers registers = start(run.inputs);
  run_nodes(0, program_.nodes.size(), registers, run);
  return finish(registers, run);
}

Plan::Registers Plan::start(const ir::Inputs& inputs) const {
  Registers registers(program_.values.size());
  size_t next = 0;
  for (size_t id = 0; id < registers.size(); ++id) {
    const ir::Value& value = program_.values[id];
    if (!value.is_outside() || value.state.defined()) continue;
    registers[id] =
        value.slot == ir::kNoSlot ? inputs.tensors.at(next++) : inputs.weights.at(value.slot);
  }
  return registers;
}

void Plan::run_nodes(size_t first, size_t end, Registers& registers, const Run& run) const {
  // Autocast would keep a cast of each wider copy of a weight, and every replay makes new copies.
  const bool caches = at::autocast::is_autocast_cache_enabled();
  const auto restore =
      c10::make_scope_exit([&] { at::autocast::set_autocast_cache_enabled(caches); });
  at::autocast::set_autocast_cache_enabled(caches && !makes_parameters_);

  torch::jit::Stack stack;
  std::optional<ir::ModeScope> scope;
  uint16_t modes = 0;
  Clock::time_point next_interrupt = Clock::now() + kTimeBetweenInterrupts;
  for (size_t index = first; index < end; ++index) {
    const Node& node = program_.nodes[index];
    if (std::exchange(modes, node.modes) != node.modes) {
      scope.reset();
      if (modes != 0) scope.emplace(program_.modes[modes]);
    }
    if (run.host != nullptr && Clock::now() >= next_interrupt) {
      run.host->check_interrupt();
      next_interrupt = Clock::now() + kTimeBetweenInterrupts;
    }
    stack.clear();
    for (const ir::Argument& argument : node.arguments)
      stack.push_back(materialize(argument, registers, run));
    if (node.has_effect()) note_effects(node, stack, registers, run.journal);
    (node.error ? expect_error : dispatch)(node, stack, run.interceptor);
    if (node.value_guard && !gives_same_answer(program_, node, stack)) throw OtherAnswer();
    store_results(node, stack, registers, run);
    // A weight's wider copy is still a parameter, and matrix products choose their path by that.
    if (node.implicit && makes_parameters_ && run.interceptor == nullptr &&
        program_.values[node.results[0].value()].requires_grad) {
      registers[node.results[0].value()].set_requires_grad(true);
    }
    for (const ValueId id : released_after_[index]) registers[id].reset();
  }
}

std::vector<c10::IValue> Plan::finish(const Registers& registers, const Run& run) const {
  std::vector<c10::IValue> outputs;
  outputs.reserve(program_.outputs.size());
  for (const ir::Argument& output : program_.outputs) {
    outputs.push_back(materialize(output, registers, run));
  }
  return outputs;
}

c10::IValue Plan::materialize(const ir::Argument& argument, const Registers& registers,
                              const Run& run) const {
  return ir::materialize(argument, run.inputs.generators,
                         [&](ValueId id) -> const at::Tensor& { return tensor_of(id, registers); });
}

const at::Tensor& Plan::tensor_of(ValueId id, const Registers& registers) const {
  const at::Tensor& state = program_.values[id].state;
  return state.defined() ? state : registers[id];
}

void Plan::note_effects(const Node& node, const torch::jit::Stack& arguments,
                        const Registers& registers, Journal& journal) const {
  for (const ValueId id : node.written) {
    const ir::Value& value = program_.values[id];
    if (program_.values[value.storage].origin == Origin::Result) continue;
    journal.before_writing(tensor_of(id, registers));
  }
  if (node.is(ir::kCommunicates)) journal.make_final();
  if (!node.is(ir::kDraws | ir::kBarrier)) return;
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator()) return journal.before_drawing(argument.toGenerator());
  }
  for_each_value(node.results, [&](ValueId id) {
    journal.before_drawing(at::globalContext().defaultGenerator(program_.values[id].device));
  });
}

void Plan::store_results(const Node& node, torch::jit::Stack& results, Registers& registers,
                         const Run& run) const {
  for (size_t i = 0; i < node.results.size(); ++i) {
    const ir::Argument& result = node.results[i];
    if (result.kind == ir::Argument::Kind::Value) {
      store(result.value(), std::move(results[i]).toTensor(), registers, run);
    } else if (result.kind != ir::Argument::Kind::Constant) {
      auto tensors = ir::tensors_in(std::exchange(results[i], {}));
      if (tensors.size() != result.values.size())
        throw Diverged(ir::name_of(node.op) + " gives another number of tensors");
      for (size_t k = 0; k < tensors.size(); ++k)
        store(result.values[k], std::move(tensors[k]), registers, run);
    }
  }
}

void Plan::store(ValueId id, at::Tensor tensor, Registers& registers, const Run& run) const {
  if (id == ir::kNoValue) return;
  const ir::Value& value = program_.values[id];
  if (run.interceptor == nullptr && !tensor.sizes().equals(value.sizes)) {
    throw Diverged(c10::str("a result has sizes ", tensor.sizes(), " instead of ",
                            c10::IntArrayRef(value.sizes)));
  }
  // Eager made this tensor afresh. Here it may be laid out differently, or be a view of another.
  if (value.restores_layout && !registers[id].defined() &&
      (!tensor.strides().equals(value.strides) || tensor.use_count() > 1 ||
       tensor.storage().use_count() > 1 || cpu::lives_in_arena(tensor))) {
    tensor = at::empty_strided(value.sizes, value.strides, tensor.options()).copy_(tensor);
  }
  registers[id] = std::move(tensor);
}

}  // namespace polytrace::replay
