// TorchScript files that are right at every size they accept, and a check for plain traces.
//
//   auto fast = polytrace::wrap(unet);
//   auto inputs = [](int64_t h, int64_t w) { return std::tuple(torch::randn({1, 4, h, w}), t); };
//   polytrace::export_model(fast, "unet.pt", inputs, {{64, 64}, {63, 65}});
//
// `inputs(height, width)` returns a call's arguments as a std::tuple. All of these run without
// gradients, and throw an exception that names the cause when they cannot do their job.
#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "polytrace/polytrace.h"
#include "polytrace/reports.h"

namespace polytrace {

// A wrapped callable under the name that it has in a file.
struct Method {
  template <class Callable>
  Method(std::string name, const Wrapped<Callable>& model)
      : name(std::move(name)), native(model.native()) {}

  std::string name;
  detail::NativeFunction native;
};

namespace detail {

using Invoker = std::function<Invocation(int64_t, int64_t)>;

template <class Callable, class Inputs>
Invoker invoker(const Wrapped<Callable>& model, Inputs inputs) {
  return [&model, inputs](int64_t height, int64_t width) mutable {
    return std::apply([&](const auto&... arguments) { return model.invocation(arguments...); },
                      inputs(height, width));
  };
}

std::vector<Hole> warm(const NativeFunction& native, const Invoker& invoker,
                       const std::vector<Size>& sizes, bool for_export);
CheckReport check(const Invoker& invoker, const std::vector<Size>& sizes);

}  // namespace detail

// Records what `sizes` need, and returns those that fell back.
template <class Callable, class Inputs>
std::vector<Hole> warm(const Wrapped<Callable>& model, Inputs inputs,
                       const std::vector<Size>& sizes) {
  return detail::warm(model.native(), detail::invoker(model, std::move(inputs)), sizes,
                      /*for_export=*/false);
}

// Writes every specialization of each method's present state, and the weights once.
void export_model(const std::vector<Method>& methods, const std::filesystem::path& path);

template <class Callable>
void export_model(const Wrapped<Callable>& model, const std::filesystem::path& path) {
  export_model({Method("forward", model)}, path);
}

// Warms first, and throws if any size falls back.
template <class Callable, class Inputs>
void export_model(const Wrapped<Callable>& model, const std::filesystem::path& path, Inputs inputs,
                  const std::vector<Size>& sizes) {
  detail::warm(model.native(), detail::invoker(model, std::move(inputs)), sizes,
               /*for_export=*/true);
  export_model(model, path);
}

// What a plain trace taken at the first size does at the others. `model` is wrapped, or is anything
// that `wrap` takes. It runs only in forked processes.
template <class Model, class Inputs>
CheckReport check(const Model& model, Inputs inputs, const std::vector<Size>& sizes) {
  if constexpr (requires { model.native(); }) {
    return detail::check(detail::invoker(model, std::move(inputs)), sizes);
  } else {
    return check(wrap(model), std::move(inputs), sizes);
  }
}

// An exported file, run with polytrace's kernels. A result is a tensor or a tuple of them.
class Loaded {
 public:
  Loaded(c10::IValue module, Options options);

  c10::IValue run(const std::string& method, const std::vector<at::Tensor>& inputs) const;
  template <class... Tensors>
  c10::IValue operator()(const Tensors&... inputs) const {
    return run("forward", {inputs...});
  }
  at::Tensor decode(const at::Tensor& latent) const;
  // The mean and the log-variance.
  std::tuple<at::Tensor, at::Tensor> encode(const at::Tensor& image) const;

  Stats stats() const { return function_.stats(); }
  std::string explain(ExplainOptions options = {}) const { return function_.explain(options); }

 private:
  c10::IValue module_;
  detail::NativeFunction function_;
};

// The disk cache is off unless `options` names a folder.
Loaded load(const std::filesystem::path& path, Options options = {},
            std::optional<c10::Device> device = std::nullopt);

}  // namespace polytrace
