#include "trace/interception.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <torch/library.h>

#include <memory>
#include <optional>
#include <utility>

#include "trace/refusal.h"

namespace polytrace::trace {
namespace {

// `torch.tensor` switches this key off while it reads its data, to hide that from tracers.
constexpr auto kHidingKey = c10::DispatchKey::DeferredInit;

thread_local Interceptor* current = nullptr;
thread_local int pauses = 0;
thread_local int operations = 0;  // that are running

struct Paused {
  Paused() {
    ++pauses;
    ++operations;
  }
  ~Paused() {
    --pauses;
    --operations;
  }
};

// The operator `is_contiguous` only calls the method, which a proxy answers and guards.
bool is_operation(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  return !name.starts_with("profiler::") && name != "aten::is_contiguous";
}

template <c10::DispatchKey kKey>
void intercept(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  // Threads that the model forks inherit the key but have no interceptor.
  const bool seen = current != nullptr && pauses == 0;
  if (seen && c10::impl::tls_is_dispatch_key_excluded(kHidingKey)) {
    if (op.operator_name().name == "aten::_local_scalar_dense") current->on_hidden_read();
    return op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey),
                              stack);
  }
  const c10::impl::ExcludeDispatchKeyGuard below(kKey);
  const bool is_unseen = current != nullptr && !seen && operations == 0;
  const Paused inside;
  if (is_unseen && op.schema().is_mutable()) current->on_unseen_write();
  if (seen && is_operation(op)) {
    current->on_operation(op, *stack);
  } else {
    op.callBoxed(stack);
  }
}

// A key has room for one fallback, and registering a second one throws.
template <c10::DispatchKey kKey>
std::optional<c10::DispatchKey> claim() {
  auto library =
      std::make_unique<torch::Library>(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
  try {
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&intercept<kKey>>());
  } catch (const c10::Error&) {
    return std::nullopt;
  }
  [[maybe_unused]] static const torch::Library* const kept = library.release();
  return kKey;
}

// PyTorch sets these two aside for tests, and both lie above autograd and autocast. One is taken as
// late as can be, so that a library which wants it has had its turn.
std::optional<c10::DispatchKey> own_key() {
  static const std::optional<c10::DispatchKey> key = [] {
    const auto first = claim<c10::DispatchKey::TESTING_ONLY_GenericWrapper>();
    return first ? first : claim<c10::DispatchKey::TESTING_ONLY_GenericMode>();
  }();
  return key;
}

c10::DispatchKey key_or_refuse() {
  if (const auto key = own_key()) return *key;
  throw Refused(Reason::ForeignMode,
                "other libraries hold every dispatch key that polytrace can use");
}

}  // namespace

void Interception::check_possible() {
  if (c10::impl::tls_is_dispatch_key_excluded(key_or_refuse()) ||
      c10::impl::tls_is_dispatch_key_excluded(kHidingKey)) {
    throw Refused(Reason::ForeignMode, "the caller has hidden its operations from tracers");
  }
}

// TorchScript's optimizer would run other operations from one call to the next.
Interception::Interception(Interceptor& interceptor)
    : key_(key_or_refuse()), outer_optimize_(torch::jit::getGraphExecutorOptimize()) {
  torch::jit::setGraphExecutorOptimize(false);
  current = &interceptor;
  pauses = 0;
}

Interception::~Interception() {
  std::exchange(current, nullptr)->on_end();
  torch::jit::setGraphExecutorOptimize(outer_optimize_);
}

c10::DispatchKeySet Interception::keys() {
  return c10::DispatchKeySet{c10::DispatchKey::TESTING_ONLY_GenericWrapper,
                             c10::DispatchKey::TESTING_ONLY_GenericMode};
}

bool Interception::active() { return current != nullptr; }
bool Interception::hidden() { return pauses > 0; }
void Interception::pause() { ++pauses; }
void Interception::resume() { --pauses; }

void Interception::expect_unseen_write() {
  if (current != nullptr) current->on_unseen_write();
}

void Interception::abandon() {
  if (current == nullptr || !c10::impl::tls_is_dispatch_key_included(key_or_refuse())) return;
  c10::impl::tls_set_dispatch_key_included(key_or_refuse(), false);
  current->on_abandon();
}

}  // namespace polytrace::trace
