#include "replay/plan.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty_strided.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "backends/cpu/arena.h"
#include "passes/analysis.h"
#include "passes/passes.h"

namespace polytrace::replay {
namespace {

using ir::for_each_value;
using ir::Node;
using ir::ValueId;
using Origin = ir::Value::Origin;

void expect_error(const Node& node, c10::function_ref<void()> call) {
  try {
    call();
  } catch (const c10::Error&) {
    return;
  }
  throw Diverged(ir::name_of(node.op) + " no longer raises");
}

}  // namespace

Plan::Plan(trace::Tape tape)
    : tape_(std::move(tape)),
      released_after_(tape_.nodes.size()),
      restores_layout_(tape_.values.size()) {
  std::vector<bool> needed_later(tape_.values.size());
  for_each_value(tape_.outputs, [&](ValueId id) { needed_later[id] = true; });
  for (size_t index = tape_.nodes.size(); index-- > 0;) {
    const auto release = [&](ValueId id) {
      if (!needed_later[id] && tape_.values[id].origin == Origin::Result) {
        released_after_[index].push_back(id);
      }
      needed_later[id] = true;
    };
    for_each_value(tape_.nodes[index].results, release);
    for_each_value(tape_.nodes[index].arguments, release);
  }
  for (const Node& node : tape_.nodes) {
    own_kernel_.push_back(passes::is_own_kernel(node) &&
                          node.op.hasKernelForDispatchKey(c10::DispatchKey::CPU));
  }
}

Plan Plan::plain(trace::Tape tape) { return Plan(std::move(tape)); }

Plan Plan::optimized(trace::Tape tape, const Options& options) {
  std::vector<std::string> rewrites = passes::optimize(tape, options);
  Plan plan(std::move(tape));
  plan.checks_sizes_ = true;
  plan.makes_parameters_ = std::ranges::any_of(plan.tape_.nodes, &Node::casts_weight);
  if (!options.exact && !rewrites.empty()) {
    const passes::Analysis analysis(plan.tape_);
    for (ValueId id = 0; id < std::ssize(plan.tape_.values); ++id) {
      const ir::Value& value = plan.tape_.values[id];
      plan.restores_layout_[id] = value.origin == Origin::Result && value.storage == id &&
                                  analysis.keeps_layout(id) && passes::is_dense(value);
    }
  }
  plan.rewrites_ = std::move(rewrites);
  return plan;
}

std::vector<c10::IValue> Plan::run(const ir::Inputs& inputs, Journal& journal,
                                   trace::Interceptor* interceptor) const {
  Registers registers = start(inputs);
  run_nodes(0, tape_.nodes.size(), registers, inputs.generators, journal, interceptor);
  return finish(registers, inputs.generators);
}

Plan::Registers Plan::start(const ir::Inputs& inputs) const {
  Registers registers(tape_.values.size());
  std::ranges::copy(inputs.tensors, registers.begin());
  return registers;
}

void Plan::run_nodes(size_t first, size_t end, Registers& registers,
                     std::span<const at::Generator> generators, Journal& journal,
                     trace::Interceptor* interceptor) const {
  // Autocast would keep a cast of each wider copy of a weight, and every replay makes new copies.
  const bool caches = at::autocast::is_autocast_cache_enabled();
  const auto restore =
      c10::make_scope_exit([&] { at::autocast::set_autocast_cache_enabled(caches); });
  at::autocast::set_autocast_cache_enabled(caches && !makes_parameters_);

  torch::jit::Stack stack;
  std::optional<ir::ModeScope> scope;
  uint16_t modes = 0;
  for (size_t index = first; index < end; ++index) {
    const Node& node = tape_.nodes[index];
    if (std::exchange(modes, node.modes) != node.modes) {
      scope.reset();
      if (modes != 0) scope.emplace(tape_.modes[modes]);
    }
    stack.clear();
    for (const ir::Argument& argument : node.arguments) {
      stack.push_back(materialize(argument, registers, generators));
    }
    if (node.has_effect()) note_effects(node, stack, registers, journal);

    const auto call = [&] {
      if (interceptor != nullptr) {
        interceptor->on_operation(node.op, stack);
      } else if (own_kernel_[index]) {
        node.op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
      } else {
        node.op.callBoxed(stack);
      }
    };
    if (node.error) {
      expect_error(node, call);
    } else {
      call();
    }

    if (node.value_guard && stack[0].toBool() != node.results[0].constant.toBool())
      throw OtherAnswer();

    for (size_t i = 0; i < node.results.size(); ++i) {
      const ir::Argument& result = node.results[i];
      if (result.kind == ir::Argument::Kind::Value) {
        store(result.value(), std::move(stack[i]).toTensor(), registers);
      } else if (result.kind != ir::Argument::Kind::Constant) {
        auto tensors = ir::tensors_in(std::exchange(stack[i], {}));
        if (tensors.size() != result.values.size()) {
          throw Diverged(ir::name_of(node.op) + " gives another number of tensors");
        }
        for (size_t k = 0; k < tensors.size(); ++k) {
          store(result.values[k], std::move(tensors[k]), registers);
        }
      }
    }
    // A weight's wider copy is still a parameter, and matrix products choose their path by that.
    if (node.implicit && makes_parameters_ && tape_.values[node.results[0].value()].requires_grad) {
      registers[node.results[0].value()].set_requires_grad(true);
    }
    for (const ValueId id : released_after_[index]) registers[id].reset();
  }
}

std::vector<c10::IValue> Plan::finish(const Registers& registers,
                                      std::span<const at::Generator> generators) const {
  std::vector<c10::IValue> outputs;
  outputs.reserve(tape_.outputs.size());
  for (const ir::Argument& output : tape_.outputs) {
    outputs.push_back(materialize(output, registers, generators));
  }
  return outputs;
}

c10::IValue Plan::materialize(const ir::Argument& argument, const Registers& registers,
                              std::span<const at::Generator> generators) const {
  return ir::materialize(argument, generators, [&](ValueId id) -> const at::Tensor& {
    return tape_.values[id].origin == Origin::State ? tape_.values[id].state : registers[id];
  });
}

void Plan::note_effects(const Node& node, const torch::jit::Stack& arguments,
                        const std::vector<at::Tensor>& registers, Journal& journal) const {
  for (const ValueId id : node.written) {
    const ir::Value& value = tape_.values[id];
    if (tape_.values[value.storage].origin == Origin::Result) continue;
    journal.before_writing(value.origin == Origin::State ? value.state : registers[id]);
  }
  if (!node.random) return;
  for (const c10::IValue& argument : arguments) {
    if (argument.isGenerator()) return journal.before_drawing(argument.toGenerator());
  }
  for_each_value(node.results, [&](ValueId id) {
    journal.before_drawing(at::globalContext().defaultGenerator(tape_.values[id].device));
  });
}

void Plan::store(ValueId id, at::Tensor tensor, std::vector<at::Tensor>& registers) const {
  if (id == ir::kNoValue) return;
  const ir::Value& value = tape_.values[id];
  if (checks_sizes_ && !tensor.sizes().equals(value.sizes)) {
    throw Diverged(c10::str("a result has sizes ", tensor.sizes(), " instead of ",
                            c10::IntArrayRef(value.sizes)));
  }
  // Eager made this tensor afresh. Here it may be laid out differently, or be a view of another.
  if (restores_layout_[id] && !registers[id].defined() &&
      (!tensor.strides().equals(value.strides) || tensor.use_count() > 1 ||
       tensor.storage().use_count() > 1 || cpu::lives_in_arena(tensor))) {
    tensor = at::empty_strided(value.sizes, value.strides, tensor.options()).copy_(tensor);
  }
  registers[id] = std::move(tensor);
}

}  // namespace polytrace::replay
