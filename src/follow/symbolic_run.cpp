#include "follow/symbolic_run.h"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <map>
#include <typeinfo>

#include "follow/segment.h"
#include "log/first_line.h"

namespace polytrace::follow {
namespace {

using trace::Disguise;
using trace::Proxy;
using trace::Reason;

c10::IValue plain_number(const c10::SymNode& node, const c10::IValue& otherwise) {
  const auto number = trace::peek(*node);
  return number ? std::visit([](auto plain) { return c10::IValue(plain); }, *number) : otherwise;
}

// A proxy must be gone before autograd sees it. `set_requires_grad` is no operation, so the real
// tensor knows nothing of that.
bool needs_gradient(const c10::IValue& value) {
  return std::ranges::any_of(ir::tensors_in(value), [](const at::Tensor& tensor) {
    const Proxy* proxy = Proxy::of(tensor);
    if (c10::GradMode::is_enabled() && tensor.defined() && tensor.requires_grad()) return true;
    return proxy != nullptr && tensor.requires_grad() != proxy->real().requires_grad();
  });
}

}  // namespace

SymbolicRun::SymbolicRun(const ir::Inputs& inputs, trace::Host& host, trace::Recorder& recorder,
                         trace::Interceptor& inner, bool pins_sizes, bool keeps_identity)
    : inputs_(inputs),
      host_(host),
      recorder_(recorder),
      inner_(inner),
      generalizer_(recorder.tape(), inputs, host),
      keeps_identity_(keeps_identity) {
  trace::MetadataReads& reads = generalizer_.reads();
  reads.guards->has_data = true;
  reads.on_data_read = [this] {
    if (!refusal_) refusal_ = {Reason::ReadsValues, "through a data pointer", host_.locate()};
  };
  if (pins_sizes) generalizer_.pin_everything(host.locate());
  for (size_t id = 0; id < inputs.tensors.size(); ++id)
    arguments_.push_back(generalizer_.proxy_for(id, inputs.tensors[id]));
  if (!keeps_identity) return;
  for (at::Tensor& proxy : std::exchange(arguments_, inputs.tensors))
    disguises_.emplace_back(std::move(proxy));
  reads.carriers.clear();  // no one else gets these proxies, so they need no settling
}

bool SymbolicRun::can_disguise(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return typeid(impl) == typeid(c10::TensorImpl) || Disguise::is_on(tensor) ||
         (typeid(impl) == typeid(Proxy) && Proxy::of(tensor) == nullptr) ||
         (typeid(impl) == typeid(StandIn) && StandIn::of(tensor) == nullptr);
}

bool SymbolicRun::shared_an_argument() const {
  return std::ranges::any_of(disguises_, &Disguise::was_shared);
}

// What the model has done to an argument's metadata, it has done to the caller's tensor.
SymbolicRun::~SymbolicRun() {
  settle_proxies();
  if (keeps_identity_) return;
  for (size_t i = 0; i < arguments_.size(); ++i) {
    const at::Tensor& given = inputs_.tensors[i];
    if (!arguments_[i].requires_grad() || !arguments_[i].is_leaf() || given.is_inference())
      continue;
    given.set_requires_grad(true);
    given.mutable_grad() = arguments_[i].grad();
  }
  for (size_t i = 0; i < settled_as_.size(); ++i) {
    if (!ir::same_view(arguments_[i].tensor_data(), settled_as_[i]))
      inputs_.tensors[i].unsafeGetTensorImpl()->shallow_copy_from(arguments_[i].getIntrusivePtr());
  }
}

void SymbolicRun::on_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const size_t base = stack.size() - op.schema().arguments().size();
  const std::vector<c10::IValue> given(stack.begin() + static_cast<ptrdiff_t>(base), stack.end());
  if (trace::announces_data_assignment(op))
    give_up({Reason::ChangesState, "it assigns to a tensor's data", host_.locate()});
  if (std::ranges::any_of(given, needs_gradient))
    give_up({Reason::NeedsGradients, "call the model under torch::NoGradGuard", host_.locate()});
  if (refusal_) give_up(*refusal_);

  if (!refusal_) note_effects(op, given);
  for (c10::IValue& argument : std::span(stack).subspan(base)) argument = plain(argument);
  try {
    perform(op, stack);
  } catch (...) {
    keep_pace(op, given);
    throw;
  }
  const ir::Node* node = keep_pace(op, given);
  if (node == nullptr) return;
  for (size_t i = 0; i < node->results.size(); ++i) {
    const ir::Argument& result = node->results[i];
    if (result.values.empty()) continue;
    const auto real = ir::tensors_in(stack[base + i]);
    stack[base + i] = ir::materialize(result, {}, [&](ir::ValueId id) {
      if (std::cmp_less(id, arguments_.size())) return arguments_[id];
      return generalizer_.proxy_for(
          id, real[std::ranges::find(result.values, id) - result.values.begin()]);
    });
  }
}

void SymbolicRun::perform(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto arguments = std::span<const c10::IValue>(stack).last(op.schema().arguments().size());
  std::vector<at::Tensor> written;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!ir::holds_tensors(arguments[i]) || !ir::writes(op, arguments, i)) continue;
    std::ranges::copy_if(ir::tensors_in(arguments[i]), std::back_inserter(written),
                         Disguise::is_on);
  }
  for (const at::Tensor& tensor : written) Disguise::set_own_sizes(tensor, false);
  const auto restore = c10::make_scope_exit([&] {
    for (const at::Tensor& tensor : written) Disguise::set_own_sizes(tensor, true);
  });
  inner_.on_operation(op, stack);
}

const ir::Node* SymbolicRun::keep_pace(const c10::OperatorHandle& op,
                                       std::span<const c10::IValue> given) {
  if (recorder_.refusal()) give_up(*recorder_.refusal());
  if (refusal_) return nullptr;
  try {
    return &generalizer_.step(op, given);
  } catch (const std::exception& error) {
    give_up(generalizer_.refusal().value_or(
        trace::Refusal{Reason::InternalError, log::first_line(error.what()), host_.locate()}));
    return nullptr;
  }
}

void SymbolicRun::note_effects(const c10::OperatorHandle& op,
                               std::span<const c10::IValue> arguments) {
  const trace::Tape& tape = recorder_.tape();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isGenerator()) journal_.before_drawing(arguments[i].toGenerator());
    if (!ir::holds_tensors(arguments[i]) || !ir::writes(op, arguments, i)) continue;
    for (const at::Tensor& tensor : ir::tensors_in(arguments[i])) {
      if (const Proxy* proxy = Proxy::of(tensor)) {
        if (tape.values[tape.values[proxy->id()].storage].is_outside())
          journal_.before_writing(proxy->real());
      } else if (tensor.defined() && ir::unsupported_kind(tensor) == nullptr) {
        journal_.before_writing(tensor);
      }
    }
  }
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return;
  journal_.before_drawing(at::globalContext().defaultGenerator(at::kCPU));
  for (const at::Tensor& input : inputs_.tensors)
    journal_.before_drawing(at::globalContext().defaultGenerator(input.device()));
}

void SymbolicRun::on_end() noexcept {
  generalizer_.reads().guards->is_over = true;
  inner_.on_end();
}

c10::IValue SymbolicRun::plain(const c10::IValue& value) {
  if (const Proxy* proxy = value.isTensor() ? Proxy::of(value.toTensor()) : nullptr)
    return proxy->real();
  if (value.isSymInt() && value.toSymInt().is_heap_allocated())
    return plain_number(value.toSymInt().toSymNode(), value);
  if (value.isSymFloat()) return plain_number(value.toSymFloat().toSymNodeImpl(), value);
  if (value.isSymBool()) return plain_number(value.toSymBool().toSymNodeImpl(), value);
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.isSymIntList() ? c10::IntType::get()
                                                   : value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(plain(item));
  return list;
}

c10::IValue SymbolicRun::for_caller(const c10::IValue& output) const {
  if (keeps_identity_ && output.isTensor()) return output;
  for (size_t i = 0; output.isTensor() && i < arguments_.size(); ++i) {
    if (arguments_[i].is_same(output.toTensor())) return inputs_.tensors[i];
  }
  return plain(output);
}

trace::Generalization SymbolicRun::conclude(std::span<const c10::IValue> outputs) {
  if (generalizer_.reads().left_the_thread)
    throw trace::Refused(Reason::UnknownTensor, "another thread takes part in the call");
  try {
    return generalizer_.conclude(outputs);
  } catch (const c10::Error&) {
    if (generalizer_.refusal()) throw trace::Refused(*generalizer_.refusal());
    throw;
  }
}

bool SymbolicRun::is_to_blame_for(const std::exception& error) {
  const std::string message = log::first_line(error.what());
  return dynamic_cast<const c10::Error*>(&error) != nullptr &&
         std::ranges::any_of(
             std::array{"SymInt", "symbolic sizes", "symbolic division", "size expression"},
             [&](const char* sign) { return message.find(sign) != message.npos; });
}

void SymbolicRun::give_up(trace::Refusal refusal) {
  if (!refusal_) refusal_ = std::move(refusal);
  if (generalizer_.reads().guards->is_over.exchange(true)) return;
  inner_.on_abandon();
  settle_proxies();
  for (const at::Tensor& argument : arguments_) settled_as_.push_back(argument.tensor_data());
}

void SymbolicRun::settle_proxies() {
  trace::MetadataReads& reads = generalizer_.reads();
  reads.guards->is_over = true;
  disguises_.clear();
  // A base comes before its views.
  std::map<const c10::TensorImpl*, std::pair<at::Tensor, at::Tensor>> settled;  // by the real one
  for (const ir::WeakTensor& carrier : std::exchange(reads.carriers, {})) {
    const at::Tensor tensor(carrier.lock());
    if (!tensor.defined()) continue;
    Proxy& proxy = *Proxy::of(tensor);
    const at::Tensor real = proxy.real();
    proxy.settle();
    settled[real.unsafeGetTensorImpl()] = {real, tensor};
    if (!real.is_view()) continue;
    const auto base = settled.find(real._base().unsafeGetTensorImpl());
    copy_view_relation(real, base == settled.end() ? at::Tensor(real._base()) : base->second.second,
                       tensor);
  }
}

}  // namespace polytrace::follow
