// Takes a model through the sizes that matter, which polytrace finds by itself.
//
//   auto inputs = [](int64_t h, int64_t w) { return std::tuple(torch::randn({1, 4, h, w}), t); };
//   polytrace::sweep(unet, inputs).assert_ok();
//
// `inputs` takes one integer for each axis, and returns a call's arguments as a std::tuple. All of
// these run without gradients, and throw an exception that names the cause when they cannot do
// their job.
#pragma once

#include <functional>
#include <tuple>
#include <utility>
#include <vector>

#include "polytrace/polytrace.h"
#include "polytrace/reports.h"

namespace polytrace {
namespace detail {

// A wrapped model with its `inputs`.
struct Driven {
  NativeFunction native;
  std::function<Invocation(const Size&)> invocation_at;
};

template <class Callable, class Inputs, size_t... kAxes>
Invocation invocation_at(const Wrapped<Callable>& model, Inputs& inputs, const Size& size,
                         std::index_sequence<kAxes...> /*axes*/) {
  constexpr size_t kMostAxes = 8;
  if constexpr (std::is_invocable_v<Inputs&, decltype(size[kAxes])...>) {
    if (size.values.size() == sizeof...(kAxes)) {
      return std::apply([&](const auto&... arguments) { return model.invocation(arguments...); },
                        inputs(size[kAxes]...));
    }
  }
  if constexpr (sizeof...(kAxes) < kMostAxes) {
    return invocation_at(model, inputs, size, std::make_index_sequence<sizeof...(kAxes) + 1>());
  } else {
    throw std::invalid_argument("inputs does not take " + std::to_string(size.values.size()) +
                                " integers: give Ranges with one axis for each of its parameters");
  }
}

// `model` is wrapped, or is anything that `wrap` takes.
template <class Model, class Inputs>
Driven driven(const Model& model, Inputs inputs) {
  if constexpr (requires { model.native(); }) {
    return {model.native(), [model, inputs](const Size& size) mutable {
              return invocation_at(model, inputs, size, std::index_sequence<>());
            }};
  } else {
    return driven(wrap(model, {.cache_dir = ""}), std::move(inputs));
  }
}

std::vector<Hole> warm(const Driven& model, const Sizes& sizes, bool for_one_file);
CheckReport sweep(const Driven& model, const Sizes& sizes);
CheckReport sweep(const Driven& model, const Sizes& sizes, const Driven& subject,
                  bool explores_subject);

}  // namespace detail

// Records what the sizes need, and returns those that have no specialization.
template <class Callable, class Inputs>
std::vector<Hole> warm(const Wrapped<Callable>& model, Inputs inputs, const Sizes& sizes = {}) {
  return detail::warm(detail::driven(model, std::move(inputs)), sizes, /*for_one_file=*/false);
}

// Holds replays against the plain model. `model` is wrapped, or is anything that `wrap` takes.
template <class Model, class Inputs>
CheckReport sweep(const Model& model, Inputs inputs, const Sizes& sizes = {}) {
  return detail::sweep(detail::driven(model, std::move(inputs)), sizes);
}

// Holds `subject` against the plain model: a callable, a module or a loaded file.
template <class Model, class Inputs, class Subject>
CheckReport sweep(const Model& model, Inputs inputs, const Sizes& sizes, const Subject& subject) {
  const detail::Driven plain = detail::driven(model, inputs);
  if constexpr (requires { subject.stats(); }) {
    const auto call = [&](const auto&... arguments) { return subject(arguments...); };
    return detail::sweep(plain, sizes, detail::driven(call, inputs), /*explores_subject=*/false);
  } else {
    // TorchScript's interpreter pins every size, so its branches cannot be found.
    constexpr bool kIsScript = requires { subject._ivalue(); };
    return detail::sweep(plain, sizes, detail::driven(subject, inputs), !kIsScript);
  }
}

}  // namespace polytrace
