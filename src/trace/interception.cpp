#include "trace/interception.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/library.h>

#include <utility>

namespace polytrace::trace {
namespace {

constexpr auto kOperationKey = c10::DispatchKey::DeferredInit;
// `torch.tensor` switches the first key off while it reads its data, and leaves this one on.
constexpr auto kReadKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
constexpr c10::DispatchKeySet kKeys{kOperationKey, kReadKey};

thread_local Interceptor* current = nullptr;
thread_local int pauses = 0;

struct Paused {
  Paused() { ++pauses; }
  ~Paused() { --pauses; }
};

void intercept(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(kKeys);
  // Threads that the model forks inherit the keys but have no interceptor.
  const bool seen = current != nullptr && pauses == 0;
  const Paused inside;
  if (seen && !op.operator_name().name.starts_with("profiler::")) {
    current->on_operation(op, *stack);
  } else {
    op.callBoxed(stack);
  }
}

void intercept_read(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard below(kReadKey);
  if (current != nullptr && pauses == 0) current->on_hidden_read();
  op.callBoxed(stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(_, DeferredInit, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&intercept>());
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

TORCH_LIBRARY_IMPL(aten, TESTING_ONLY_GenericMode, library) {
  library.impl("_local_scalar_dense", torch::CppFunction::makeFromBoxedFunction<&intercept_read>());
}

// TorchScript's optimizer would run other operations from one call to the next.
Interception::Interception(Interceptor& interceptor)
    : keys_(kKeys), outer_optimize_(torch::jit::getGraphExecutorOptimize()) {
  torch::jit::setGraphExecutorOptimize(false);
  current = &interceptor;
  pauses = 0;
}

Interception::~Interception() {
  std::exchange(current, nullptr)->on_end();
  torch::jit::setGraphExecutorOptimize(outer_optimize_);
}

bool Interception::active() { return current != nullptr; }
bool Interception::hidden() { return pauses > 0; }
void Interception::pause() { ++pauses; }
void Interception::resume() { --pauses; }

}  // namespace polytrace::trace
