#include "polytrace/torchscript.h"

#include <c10/core/GradMode.h>
#include <unistd.h>

#include "api/value_tree.h"
#include "api/warming.h"
#include "api/wrapping.h"
#include "torchscript/check.h"
#include "torchscript/lowering.h"

namespace polytrace {
namespace {

using torchscript::Tensors;

template <class Replace>
c10::IValue map_tensors(const c10::IValue& tree, Replace&& replace) {
  std::string ignored;
  return api::map_leaves(tree, ignored, trace::Reason::UnsupportedArgument,
                         [&](const c10::IValue& leaf) {
                           const bool is_one = leaf.isTensor() && leaf.toTensor().defined();
                           return is_one ? c10::IValue(replace(leaf.toTensor())) : leaf;
                         });
}

Tensors tensors_of(const c10::IValue& tree) {
  Tensors tensors;
  map_tensors(tree, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  return tensors;
}

Options without_disk_by_default(Options options) {
  if (!options.cache_dir) options.cache_dir = "";
  return options;
}

}  // namespace

namespace detail {

std::vector<Hole> warm(const NativeFunction& native, const Invoker& invoker,
                       const std::vector<Size>& sizes, bool for_export) {
  return api::warm(
      function_of(native).name(), sizes,
      [&](Size size) { return force_watch(native, std::apply(invoker, size)); }, for_export);
}

CheckReport check(const Invoker& invoker, const std::vector<Size>& sizes) {
  const auto example = [&](Size size) {
    const Invocation call = std::apply(invoker, size);
    return torchscript::Example{tensors_of(call.arguments), [call](const Tensors& inputs) {
                                  auto next = inputs.begin();
                                  return tensors_of(call.body(map_tensors(
                                      call.arguments, [&](const at::Tensor&) { return *next++; })));
                                }};
  };
  const auto branch_between = [&](Size first, Size second) {
    const NativeFunction native({}, without_disk_by_default({}));
    const runtime::WatchResult origin = force_watch(native, std::apply(invoker, first));
    return api::branch_between(origin, force_watch(native, std::apply(invoker, second)));
  };
  const auto fork_plain = [] {
    const int child = fork();
    if (child == 0) runtime::step_aside();
    return child;
  };
  return torchscript::check({example, branch_between, fork_plain}, sizes);
}

}  // namespace detail

void export_model(const std::vector<Method>& methods, const std::filesystem::path& path) {
  std::vector<torchscript::Method> lowered;
  for (const auto& [name, native] : methods) {
    const runtime::Function& function = detail::function_of(native);
    lowered.push_back(
        api::method_of(name, function.name(), function.branch_sets(detail::present_state(native))));
  }
  torchscript::export_file(lowered, path);
}

Loaded::Loaded(c10::IValue module, Options options)
    : module_(std::move(module)),
      function_({{}, module_, {}}, without_disk_by_default(std::move(options))) {
  // TorchScript's interpreter reads sizes as plain numbers, so each one is recorded for itself.
  detail::function_of(function_).expect_many_sizes();
}

c10::IValue Loaded::run(const std::string& method, const std::vector<at::Tensor>& inputs) const {
  const c10::NoGradGuard no_grad;
  return function_.call(std::tuple(method, inputs), typeid(Loaded), [&](const c10::IValue& call) {
    return torchscript::run_method(module_, method,
                                   call.toTupleRef().elements()[1].toListRef().vec());
  });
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
