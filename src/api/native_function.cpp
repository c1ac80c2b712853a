// Presents a C++ call to the runtime.
#include "polytrace/native_function.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <mutex>
#include <set>
#include <utility>

#include "api/module_state.h"
#include "api/source_line.h"
#include "api/value_tree.h"
#include "api/wrapping.h"
#include "graph/hasher.h"
#include "log/first_line.h"
#include "runtime/function.h"

namespace polytrace::detail {

using api::map_leaves;
using runtime::StateId;
using trace::Reason;
using trace::Refused;

class RecentStates {
 public:
  StateId find(const api::ModuleState& state) {
    const std::scoped_lock lock(mutex_);
    const auto known = states_.find(state.fingerprint);
    return known ? known->id : runtime::kUnknownState;
  }

  StateId add(const api::ModuleState& state, runtime::Function& function) {
    runtime::Discarded discarded;
    const std::scoped_lock lock(mutex_);
    if (const auto known = states_.find(state.fingerprint)) return known->id;
    if (states_.items().size() == runtime::limits::kStates) {
      function.forget(states_.items().back().second->id);
    }
    states_.put(state.fingerprint, std::make_shared<Known>(Known{++last_id_, state}), discarded);
    return last_id_;
  }

 private:
  struct Known {
    StateId id;
    api::ModuleState state;
  };

  std::mutex mutex_;
  StateId last_id_ = runtime::kUnknownState;
  runtime::Lru<std::string, Known> states_{runtime::limits::kStates};
};

struct Wrapping {
  Wrapping(Model wrapped, Options options)
      : model(std::move(wrapped)),
        source(api::format_line(model.where.file_name(), static_cast<int>(model.where.line()))),
        function(api::name_of(model), source, std::move(options)) {}

  const Model model;
  const std::string source;
  const bool disabled = runtime::is_disabled();
  runtime::Function function;
  RecentStates states;
};

namespace {

bool is_output(const c10::IValue& leaf) {
  return (leaf.isTensor() && leaf.toTensor().defined()) ||
         (leaf.isScalar() && !leaf.isComplexDouble());
}

// The result with a placeholder for each output, so that it keeps no tensor alive.
runtime::Outcome take_apart(const c10::IValue& result) {
  runtime::Outcome outcome;
  std::string& structure = outcome.recipe.structure;
  outcome.recipe.detail = std::make_shared<c10::IValue>(
      map_leaves(result, structure, Reason::UnsupportedResult, [&](const c10::IValue& leaf) {
        if (leaf.isObject() || leaf.isGenerator()) {
          throw Refused(Reason::UnsupportedResult, "a " + leaf.tagKind());
        }
        if (!is_output(leaf)) {
          api::append_constant(structure, leaf);
          return leaf;
        }
        structure += leaf.isTensor() ? "tensor" : "number";
        outcome.outputs.push_back(leaf);
        return c10::IValue(0);
      }));
  return outcome;
}

template <class Item, class Same>
size_t position_in(std::vector<Item>& items, const Item& item, Same&& same) {
  const size_t position = std::ranges::find_if(items, same) - items.begin();
  if (position == items.size()) items.push_back(item);
  return position;
}

class NativeCall final : public runtime::Call {
 public:
  NativeCall(Wrapping& wrapping, const Invocation& invocation)
      : wrapping_(wrapping),
        arguments_(invocation.arguments),
        types_(*invocation.types),
        body_(invocation.body) {}

  c10::IValue result;

  std::string locate() override {
    const std::string line = api::model_line();
    return line.empty() ? wrapping_.source : line;
  }

  // A lambda's captures cannot be listed, so any tensor may be one.
  bool may_hold(const at::Tensor& /*tensor*/) override { return true; }
  bool may_hold(const at::Generator& /*generator*/) override { return true; }

  const runtime::Signature& identify() override {
    signature_ = read_arguments();
    state_ = std::make_unique<api::ModuleState>(wrapping_.model, wrapping_.function.options());
    for (const at::Tensor& input : signature_.inputs.tensors) {
      if (std::ranges::any_of(state_->tensors, [&](const auto& t) { return t.is_same(input); })) {
        throw Refused(Reason::UnsupportedArgument, "it is one of the model's own tensors");
      }
    }
    signature_.state = wrapping_.states.find(*state_);
    return signature_;
  }

  const runtime::Signature& prepare_to_watch() override {
    signature_.state = wrapping_.states.add(*state_, wrapping_.function);
    runs_code_ = true;
    return signature_;
  }

  // All lambdas have one name.
  std::string kind() const override {
    std::set<c10::ScalarType> types;
    for (const at::Tensor& tensor : state_->tensors) types.insert(tensor.scalar_type());
    std::string kind = wrapping_.source;
    for (const c10::ScalarType type : types) kind += c10::toString(type);
    return kind;
  }

  std::vector<std::string> input_names() override {
    std::vector<std::string> names;
    names.reserve(signature_.inputs.tensors.size());
    for (size_t i = 0; i < signature_.inputs.tensors.size(); ++i)
      names.push_back(c10::str("input", i));
    return names;
  }

  void run() override { result = body_(arguments_); }
  void run_watched(std::span<const at::Tensor> stand_ins) override {
    result = body_(stand_ins.empty() ? arguments_ : arguments_with(stand_ins));
  }

  bool has_pointers() const override { return runs_code_ && wrapping_.model.script.isNone(); }
  bool is_exposed(const at::Tensor& tensor) override {
    if (registered_.empty()) {
      for (const at::Tensor& weight : state_->tensors) {
        if (weight.defined() && weight.has_storage())
          registered_.insert(weight.storage().unsafeGetStorageImpl());
      }
    }
    if (registered_.count(tensor.storage().unsafeGetStorageImpl()) != 0) return false;
    return !tensor.storage().resizable() || (has_pointers() && !tensor.requires_grad());
  }
  bool takes_symbolic_sizes() const override { return true; }
  // All that a scripted module can read is among its attributes.
  bool vouches_for_state() const override {
    return wrapping_.function.options().key || !wrapping_.model.script.isNone();
  }

  void check_purity(const std::optional<trace::Refusal>& found) override {
    if (found) throw Refused(*found);
    const api::ModuleState now(wrapping_.model, wrapping_.function.options());
    if (now.fingerprint != state_->fingerprint) throw Refused(Reason::ChangesState, "its own");
    const runtime::Signature after = read_arguments();
    if (after.key != signature_.key ||
        !std::ranges::equal(after.inputs.tensors, signature_.inputs.tensors,
                            &at::Tensor::is_same)) {
      throw Refused(Reason::ChangesState, "it writes to a list or dict among its arguments");
    }
  }

  runtime::Outcome outcome(bool /*to_keep*/) override { return take_apart(result); }

  runtime::Outcome run_without_data(std::span<const at::Tensor> stand_ins) override {
    try {
      return take_apart(body_(arguments_with(stand_ins)));
    } catch (const std::exception& error) {
      const std::string_view message = error.what();
      if (message.starts_with("Cannot access data pointer")) {
        throw Refused(Reason::ReadsValues, "through a data pointer");
      }
      throw Refused(Reason::NotRepeatable, log::first_line(message));
    }
  }

  runtime::Later for_later() const override {
    if (vouches_for_state()) return {};
    std::vector<at::Tensor> placeholders(signature_.inputs.tensors.size());
    std::ranges::generate(placeholders, [] { return at::empty({0}); });
    return [&wrapping = wrapping_, modes = at::ThreadLocalState(),
            invocation = Invocation{arguments_with(placeholders), &types_, body_}](auto use) {
      const at::ThreadLocalStateGuard same_modes(modes);
      NativeCall call(wrapping, invocation);
      use(call);
    };
  }

  void deliver(const runtime::Recipe& recipe, std::vector<c10::IValue> outputs) override {
    size_t next = 0;
    std::string ignored;
    result = map_leaves(
        *static_cast<const c10::IValue*>(recipe.detail.get()), ignored, Reason::UnsupportedResult,
        [&](const c10::IValue& leaf) { return leaf.isInt() ? outputs[next++] : leaf; });
  }

 private:
  c10::IValue arguments_with(std::span<const at::Tensor> stand_ins) const {
    const auto& tensors = signature_.inputs.tensors;
    std::string ignored;
    return map_leaves(arguments_, ignored, Reason::UnsupportedArgument,
                      [&](const c10::IValue& leaf) {
                        for (size_t i = 0; leaf.isTensor() && i < tensors.size(); ++i) {
                          if (tensors[i].is_same(leaf.toTensor())) return c10::IValue(stand_ins[i]);
                        }
                        return leaf;
                      });
  }

  runtime::Signature read_arguments() const {
    runtime::Signature signature;
    ir::Inputs& inputs = signature.inputs;
    std::string structure = types_.name();
    std::string constants;
    map_leaves(arguments_, structure, Reason::UnsupportedArgument, [&](const c10::IValue& leaf) {
      if (leaf.isObject()) throw Refused(Reason::UnsupportedArgument, "an object");
      if (leaf.isTensor() && leaf.toTensor().defined()) {
        const at::Tensor& tensor = leaf.toTensor();
        structure += c10::str(
            't', position_in(inputs.tensors, tensor,
                             [&](const at::Tensor& known) { return known.is_same(tensor); }));
      } else if (leaf.isGenerator()) {
        const at::Generator generator = leaf.toGenerator();
        structure +=
            c10::str('g', position_in(inputs.generators, generator,
                                      [&](const auto& known) { return known == generator; }));
      } else {
        api::append_constant(constants, leaf);
      }
      return leaf;
    });
    signature.family = graph::hash_bytes(structure);
    signature.key = structure + constants;
    return signature;
  }

  Wrapping& wrapping_;
  const c10::IValue& arguments_;
  const std::type_info& types_;
  const decltype(Invocation::body)& body_;
  runtime::Signature signature_;
  bool runs_code_ = false;
  std::unique_ptr<api::ModuleState> state_;
  ska::flat_hash_set<const c10::StorageImpl*> registered_;  // the memory of its tensors
};

}  // namespace

NativeFunction::NativeFunction(Model model, Options options)
    : wrapping_(std::make_shared<Wrapping>(std::move(model), std::move(options))) {}

c10::IValue NativeFunction::call(const Invocation& invocation) const {
  if (wrapping_->disabled) return invocation.body(invocation.arguments);
  NativeCall call(*wrapping_, invocation);
  wrapping_->function(call);
  return std::move(call.result);
}

runtime::Function& function_of(const NativeFunction& native) { return native.wrapping().function; }

StateId present_state(const NativeFunction& native) {
  Wrapping& wrapping = native.wrapping();
  return wrapping.states.find(api::ModuleState(wrapping.model, wrapping.function.options()));
}

runtime::WatchResult force_watch(const NativeFunction& native, const Invocation& invocation) {
  NativeCall call(native.wrapping(), invocation);
  return function_of(native).force_watch(call);
}

Stats NativeFunction::stats() const { return wrapping_->function.stats(); }
std::string NativeFunction::explain(ExplainOptions options) const {
  return wrapping_->function.explain(options.plans, options.full);
}

}  // namespace polytrace::detail
