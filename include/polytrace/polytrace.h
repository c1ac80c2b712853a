// polytrace::wrap: a callable or a module that gives eager's result at every size, faster.
//
//   auto fast = polytrace::wrap(unet);
//   at::Tensor noise = fast(latent, timestep, text);
//
// Arguments and results are anything that a c10::IValue holds: tensors, numbers, strings,
// generators, and optionals, vectors and tuples of them. The model's code runs once in every call,
// while a plan does its arithmetic, unless `Options::key` vouches for its state.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <concepts>
#include <functional>
#include <memory>
#include <source_location>
#include <string>
#include <tuple>
#include <utility>

#include "polytrace/native_function.h"
#include "polytrace/options.h"

namespace polytrace {

// Copies share one cache, and any number of threads may call at once.
template <class Callable>
class Wrapped {
 public:
  Wrapped(Callable callable, detail::Model model, Options options)
      : callable_(std::make_shared<Callable>(std::move(callable))),
        function_(std::move(model), std::move(options)) {}

  template <class... Arguments>
  auto operator()(const Arguments&... arguments) const {
    using Result = std::decay_t<std::invoke_result_t<Callable&, const Arguments&...>>;
    static_assert(!std::is_void_v<Result>, "a wrapped model must return its result");
    return function_.call(invocation(arguments...)).template to<Result>();
  }

  Stats stats() const { return function_.stats(); }
  // Each specialization with its guards and hits, and the reason for each recording and fallback.
  std::string explain(ExplainOptions options = {}) const { return function_.explain(options); }

  // These two are for polytrace/torchscript.h.
  const detail::NativeFunction& native() const { return function_; }
  template <class... Arguments>
  detail::Invocation invocation(const Arguments&... arguments) const {
    using Tuple = std::tuple<detail::Stored<Arguments>...>;
    return {c10::IValue(Tuple(arguments...)), &typeid(Tuple),
            [callable = callable_](const c10::IValue& tuple) {
              return c10::IValue(std::apply(*callable, tuple.to<Tuple>()));
            }};
  }

 private:
  std::shared_ptr<Callable> callable_;
  detail::NativeFunction function_;
};

// One method of a torch::nn module, such as `&AutoencoderImpl::decode`. The module's parameters,
// buffers, children and training flags are guarded.
template <class Module, class Method>
  requires std::is_member_function_pointer_v<Method>
auto wrap(const Module& module, Method method, Options options = {},
          std::source_location where = std::source_location::current()) {
  auto pointer = detail::pointer_to(module);
  return Wrapped(std::bind_front(method, pointer), {pointer, {}, where}, std::move(options));
}

// A callable, the `forward` of a torch::nn module (a holder or a shared_ptr), or the `forward` of a
// scripted torch::jit::Module.
template <class Model>
auto wrap(Model&& model, Options options = {},
          std::source_location where = std::source_location::current()) {
  if constexpr (requires { model._ivalue(); }) {
    const auto forward = [script = model](const auto&... arguments) mutable {
      return script.forward({c10::IValue(arguments)...});
    };
    return Wrapped(forward, {{}, model._ivalue(), where}, std::move(options));
  } else if constexpr (requires { model->is_training(); }) {
    auto pointer = detail::pointer_to(model);
    const auto forward = [pointer](const auto&... arguments) {
      return pointer->forward(arguments...);
    };
    return Wrapped(forward, {pointer, {}, where}, std::move(options));
  } else {
    return Wrapped(std::forward<Model>(model), {{}, {}, where}, std::move(options));
  }
}

}  // namespace polytrace
