#include "api/sweep.h"

#include "api/value_tree.h"
#include "api/wrapping.h"

namespace polytrace {
namespace {

using detail::Invocation;
using sweeping::Tensors;

bool is_defined_tensor(const c10::IValue& leaf) {
  return leaf.isTensor() && leaf.toTensor().defined();
}

size_t place_of(const at::Tensor& tensor, std::span<const at::Tensor> tensors) {
  const auto is_it = [&](const at::Tensor& known) { return known.is_same(tensor); };
  return std::ranges::find_if(tensors, is_it) - tensors.begin();
}

// Without a way to watch it.
sweeping::Call take_apart_arguments(const c10::IValue& arguments) {
  sweeping::Call call;
  std::string constants;
  api::map_leaves(arguments, call.form, trace::Reason::UnsupportedArgument,
                  [&](const c10::IValue& leaf) {
                    if (is_defined_tensor(leaf)) {
                      const size_t place = place_of(leaf.toTensor(), call.tensors);
                      if (place == call.tensors.size()) call.tensors.push_back(leaf.toTensor());
                      constants += c10::str('t', place);
                    } else if (!leaf.isGenerator() && !leaf.isObject()) {
                      api::append_constant(constants, leaf);
                    }
                    return leaf;
                  });
  call.form += constants;
  return call;
}

// With copies of its generators, so that each run draws the same.
c10::IValue arguments_with(const c10::IValue& arguments, std::span<const at::Tensor> stand_ins) {
  const Tensors own = take_apart_arguments(arguments).tensors;
  std::string ignored;
  return api::map_leaves(arguments, ignored, trace::Reason::UnsupportedArgument,
                         [&](const c10::IValue& leaf) -> c10::IValue {
                           if (leaf.isGenerator()) return leaf.toGenerator().clone();
                           if (!is_defined_tensor(leaf)) return leaf;
                           return stand_ins[place_of(leaf.toTensor(), own)];
                         });
}

sweeping::Run run_of(c10::IValue arguments, std::function<c10::IValue(const c10::IValue&)> body) {
  return [arguments = std::move(arguments), body = std::move(body)](const Tensors& inputs) {
    Tensors outputs;
    std::string ignored;
    api::map_leaves(body(arguments_with(arguments, inputs)), ignored,
                    trace::Reason::UnsupportedResult, [&](const c10::IValue& leaf) {
                      if (is_defined_tensor(leaf)) outputs.push_back(leaf.toTensor());
                      return leaf;
                    });
    return outputs;
  };
}

sweeping::Model model_of(const detail::Driven& model, const detail::NativeFunction& native) {
  return {function_of(model.native).name(), [&model, native](const Size& size) {
            const Invocation invocation = model.invocation_at(size);
            sweeping::Call call = take_apart_arguments(invocation.arguments);
            call.watch = [native, invocation](std::span<const at::Tensor> stand_ins) {
              Invocation made = invocation;
              if (!stand_ins.empty()) made.arguments = arguments_with(made.arguments, stand_ins);
              return force_watch(native, made);
            };
            return call;
          }};
}

}  // namespace

sweeping::Model api::scout_of(const detail::Driven& model) {
  return model_of(model, detail::NativeFunction({}, {.strict = true, .cache_dir = ""}));
}

sweeping::Example api::example_of(const Invocation& call) {
  return {take_apart_arguments(call.arguments).tensors, run_of(call.arguments, call.body)};
}

namespace detail {

std::vector<Hole> warm(const Driven& model, const Sizes& sizes, bool for_one_file) {
  const auto forgets_stale_branches = [&] {
    return for_one_file &&
           function_of(model.native).forget_unless_repeatable(present_state(model.native));
  };
  const auto run = [&] {
    return sweeping::warm(model_of(model, model.native), sizes, for_one_file);
  };
  forgets_stale_branches();
  std::vector<Hole> holes = run();
  // These inputs may have led to the branches of other calls than the latest.
  return forgets_stale_branches() ? run() : holes;
}

CheckReport sweep(const Driven& model, const Sizes& sizes) {
  const auto example_at = [&](const Size& size) {
    const Invocation call = model.invocation_at(size);
    sweeping::Example example = api::example_of(call);
    example.subject = run_of(call.arguments, [&model, call](const c10::IValue& arguments) {
      return model.native.call({arguments, call.types, call.body});
    });
    return example;
  };
  const runtime::Function* function = &function_of(model.native);
  return sweeping::sweep(sweeping::wrapped_subject(function->name(), example_at, {function}),
                         sweeping::itinerary_for(api::scout_of(model), nullptr, sizes));
}

CheckReport sweep(const Driven& model, const Sizes& sizes, const Driven& subject,
                  bool explores_subject) {
  const auto example_at = [&](const Size& size) {
    const Invocation call = model.invocation_at(size);
    sweeping::Example example = api::example_of(call);
    example.subject = run_of(call.arguments, subject.invocation_at(size).body);
    return example;
  };
  const sweeping::Model scout = api::scout_of(subject);
  return sweeping::sweep(
      {"The subject", example_at},
      sweeping::itinerary_for(api::scout_of(model), explores_subject ? &scout : nullptr, sizes));
}

}  // namespace detail
}  // namespace polytrace
