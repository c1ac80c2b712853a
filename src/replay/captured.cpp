#include "replay/captured.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>

namespace polytrace::replay {
namespace {

std::vector<at::Tensor> copy_out(const std::vector<at::Tensor>& results) {
  std::vector<at::Tensor> copies;
  for (const at::Tensor& result : results) {
    const c10::InferenceMode as_made(result.is_inference());
    size_t twin = 0;
    while (!results[twin].is_alias_of(result)) ++twin;
    // As bytes, since results of several types may share the memory.
    const at::Tensor owner =
        twin < copies.size()
            ? copies[twin]
            : at::empty({0}, result.options().dtype(at::kByte)).set_(result.storage()).clone();
    copies.push_back(
        at::empty({0}, result.options())
            .set_(owner.storage(), result.storage_offset(), result.sizes(), result.strides()));
  }
  return copies;
}

}  // namespace

Captured::Premises Captured::premises_of(const Plan& plan, const Capturable& part,
                                         const Plan::Registers& registers) {
  const at::Context& context = at::globalContext();
  Premises premises{
      static_cast<int64_t>(
          context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL)),
      static_cast<int64_t>(context.float32Precision(at::Float32Backend::CUDA, at::Float32Op::CONV)),
      static_cast<int64_t>(context.allowFP16ReductionCuBLAS()),
      static_cast<int64_t>(context.allowBF16ReductionCuBLAS()),
      context.allowFP16AccumulationCuBLAS(),
      context.deterministicCuDNN(),
      context.benchmarkCuDNN()};
  for (const ir::ValueId id : part.weights) {
    const at::Tensor& weight = plan.tensor_of(id, registers);
    premises.push_back(reinterpret_cast<intptr_t>(weight.storage().data()));
    premises.push_back(weight.storage_offset());
  }
  for (const ir::ValueId id : part.arguments) {
    const at::Tensor& argument = registers[id];
    premises.insert(premises.end(), argument.strides().begin(), argument.strides().end());
  }
  return premises;
}

Captured::Captured(std::shared_ptr<cuda::Pool> pool, const Plan& plan, const Capturable& part,
                   std::span<const at::Tensor> arguments, const Plan::Registers& weights)
    : pool_(std::move(pool)) {
  Plan::Registers given(plan.program().values.size());
  for (const ir::ValueId id : part.weights) given[id] = weights[id];
  for (size_t i = 0; i < arguments.size(); ++i) {
    const at::Tensor& model = arguments[i];
    arguments_.push_back(at::empty_strided(model.sizes(), model.strides(), model.options()));
    given[part.arguments[i]] = arguments_.back();
  }
  // Orders later launches, on any stream, after this stream's earlier use of that memory.
  pool_->take_turn([&] { copy_in(arguments); });

  graph_ = pool_->capture([&plan, &part, given] {
    // Autocast's cached copies of weights would be freed, or go stale, under the graph.
    const auto restore = c10::make_scope_exit([cached = at::autocast::is_autocast_cache_enabled()] {
      at::autocast::set_autocast_cache_enabled(cached);
    });
    at::autocast::set_autocast_cache_enabled(false);
    Plan::Registers registers = given;
    Journal unused;
    plan.run_nodes(part.first, plan.program().nodes.size(), registers, {{}, unused});
    std::vector<at::Tensor> results;
    results.reserve(part.results.size());
    for (const ir::ValueId id : part.results) results.push_back(registers[id]);
    return results;
  });
}

std::vector<at::Tensor> Captured::launch(std::span<const at::Tensor> arguments) {
  std::vector<at::Tensor> results;
  pool_->take_turn([&] {
    copy_in(arguments);
    results = copy_out(graph_->launch());
  });
  return results;
}

size_t Captured::bytes() const {
  size_t total = 0;
  for (const at::Tensor& argument : arguments_) total += argument.storage().nbytes();
  return total;
}

void Captured::copy_in(std::span<const at::Tensor> arguments) {
  const c10::NoGradGuard no_grad;
  for (size_t i = 0; i < arguments.size(); ++i)
    ir::span_of(arguments_[i]).copy_(ir::span_of(arguments[i]));
}

}  // namespace polytrace::replay
