// TorchScript files that are right at every size they accept, and a check for plain traces.
//
//   auto fast = polytrace::wrap(unet);
//   auto inputs = [](int64_t h, int64_t w) { return std::tuple(torch::randn({1, 4, h, w}), t); };
//   polytrace::export_model(fast, "unet.pt", inputs);
//
// `inputs` and `sizes` are as in polytrace/sweep.h.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <filesystem>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "polytrace/sweep.h"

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

torch::jit::Module module_of(const NativeFunction& native);
CheckReport check(const Driven& model, const Sizes& sizes);

}  // namespace detail

// Writes every specialization of each method's present state, and the weights once. The model's
// code runs again for each, without data, to show that it still does the same.
void export_model(const std::vector<Method>& methods, const std::filesystem::path& path);

template <class Callable>
void export_model(const Wrapped<Callable>& model, const std::filesystem::path& path) {
  export_model({Method("forward", model)}, path);
}

// Warms first, and throws if any size falls back. Returns the sizes that the file does not serve.
template <class Callable, class Inputs>
std::vector<Hole> export_model(const Wrapped<Callable>& model, const std::filesystem::path& path,
                               Inputs inputs, const Sizes& sizes = {}) {
  auto holes = detail::warm(detail::driven(model, std::move(inputs)), sizes, /*for_one_file=*/true);
  export_model(model, path);
  return holes;
}

// What export_model would write, in memory. It shares the model's weights. `model` is wrapped, or
// is anything that `wrap` takes.
template <class Model, class Inputs>
torch::jit::Module trace_model(const Model& model, Inputs inputs, const Sizes& sizes = {}) {
  const detail::Driven driven = detail::driven(model, std::move(inputs));
  detail::warm(driven, sizes, /*for_one_file=*/true);
  return detail::module_of(driven.native);
}

// A sweep of the plain trace taken at the first size, which runs in forked processes.
template <class Model, class Inputs>
CheckReport check(const Model& model, Inputs inputs, const Sizes& sizes = {}) {
  return detail::check(detail::driven(model, std::move(inputs)), sizes);
}

// An exported file, run with polytrace's kernels. A result is a tensor or a tuple of them. A size
// that it does not serve gets a std::runtime_error that quotes the guard.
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

  torch::jit::Module module() const { return module_.toModule(); }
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
