#include "polytrace/torchscript.h"

#include <c10/core/GradMode.h>
#include <unistd.h>

#include "api/sweep.h"
#include "api/warming.h"
#include "api/wrapping.h"
#include "torchscript/check.h"
#include "torchscript/lowering.h"

namespace polytrace {
namespace {

torchscript::Method lowered(std::string name, const detail::NativeFunction& native) {
  runtime::Function& function = detail::function_of(native);
  if (const auto refusal = function.forget_unless_repeatable(detail::present_state(native))) {
    throw std::runtime_error(function.name() + " no longer does what was recorded (" +
                             refusal->text() +
                             "). It has changed since, or it captures a tensor that was also an "
                             "argument. Give inputs to export it");
  }
  return api::method_of(std::move(name), function.name(),
                        function.branch_sets(detail::present_state(native)));
}

Options without_disk_by_default(Options options) {
  if (!options.cache_dir) options.cache_dir = "";
  return options;
}

}  // namespace

namespace detail {

torch::jit::Module module_of(const NativeFunction& native) {
  const torchscript::Method forward = lowered("forward", native);
  return torchscript::module_of({&forward, 1}).toModule();
}

CheckReport check(const Driven& model, const Sizes& sizes) {
  const sweeping::Model scout = api::scout_of(model);
  const auto example_at = [&](const Size& size) {
    return api::example_of(model.invocation_at(size));
  };
  const auto branch_between = [&](const Size& first, const Size& second) {
    return sweeping::branch_between(scout, first, second);
  };
  const auto fork_plain = [] {
    const int child = fork();
    if (child == 0) runtime::step_aside();
    return child;
  };
  return torchscript::check({example_at, branch_between, fork_plain},
                            sweeping::itinerary_for(scout, nullptr, sizes));
}

}  // namespace detail

void export_model(const std::vector<Method>& methods, const std::filesystem::path& path) {
  std::vector<torchscript::Method> all;
  all.reserve(methods.size());
  for (const auto& [name, native] : methods) all.push_back(lowered(name, native));
  torchscript::export_file(all, path);
}

Loaded::Loaded(c10::IValue module, Options options)
    : module_(std::move(module)),
      function_({{}, module_, {}}, without_disk_by_default(std::move(options))) {
  // TorchScript's interpreter reads sizes as plain numbers, so each one is recorded for itself.
  detail::function_of(function_).expect_many_sizes();
}

c10::IValue Loaded::run(const std::string& method, const std::vector<at::Tensor>& inputs) const {
  const c10::NoGradGuard no_grad;
  const auto body = [&](const c10::IValue& call) {
    return torchscript::run_method(module_, method,
                                   call.toTupleRef().elements()[1].toListRef().vec());
  };
  return function_.call({std::tuple(method, inputs), &typeid(Loaded), body});
}

at::Tensor Loaded::decode(const at::Tensor& latent) const {
  return run("decode", {latent}).toTensor();
}

std::tuple<at::Tensor, at::Tensor> Loaded::encode(const at::Tensor& image) const {
  return run("encode", {image}).to<std::tuple<at::Tensor, at::Tensor>>();
}

Loaded load(const std::filesystem::path& path, Options options, std::optional<c10::Device> device) {
  return {torchscript::load_export(path, device), std::move(options)};
}

}  // namespace polytrace
