#include "trace/recorder.h"

#include <c10/core/GradMode.h>
#include <malloc.h>

#include <algorithm>

namespace polytrace::trace {
namespace {

using Kind = Argument::Kind;
using Origin = Value::Origin;

constexpr size_t kMostNodes = 1'000'000;
constexpr size_t kBytesBetweenSweeps = size_t{1} << 20;
constexpr size_t kBytesBetweenTrims = size_t{256} << 20;

bool is_whole(c10::ScalarType type) { return c10::isIntegralType(type, /*includeBool=*/true); }

void forget_dead(auto& references, auto& by_address) {
  std::erase_if(references, [&](const auto& reference) {
    if (!reference.expired()) return false;
    by_address.erase(reference._unsafe_get_target());
    return true;
  });
}

// An operation that warns is never put off, which would lose the warning.
class WarningNotice final : public c10::WarningHandler {
 public:
  explicit WarningNotice(Node& node) : node_(node) {}

  void process(const c10::Warning& warning) override {
    node_.traits |= kMayRefuse;
    outer_->process(warning);
  }

 private:
  Node& node_;
  c10::WarningHandler* const outer_ = c10::WarningUtils::get_warning_handler();
  const c10::WarningUtils::WarningHandlerGuard guard_{this};
};

}  // namespace

Recorder::Recorder(const Inputs& inputs, Host& host) : inputs_(inputs), host_(host) {
  tape_.modes.push_back(Modes::current());
  tape_.input_count = inputs.tensors.size();
  for (const at::Tensor& tensor : inputs.tensors) add_value(tensor, Origin::Input);
}

template <class Step>
void Recorder::unless_refused(Step&& step) {
  if (refusal_) return;
  try {
    step();
  } catch (const Refused& refused) {
    refusal_ = {refused.refusal.reason, refused.refusal.detail, host_.locate()};
  } catch (const std::exception& error) {
    refusal_ = {Reason::InternalError, error.what(), host_.locate()};
  }
}

void Recorder::on_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  record(op, stack, [&] { op.callBoxed(stack); });
}

void Recorder::record(const c10::OperatorHandle& op, torch::jit::Stack& stack,
                      c10::function_ref<void()> perform) {
  const size_t base = stack.size() - op.schema().arguments().size();
  unless_refused([&] { follow_weight_casts(); });
  tidy_heap();
  if (announces_data_assignment(op)) {
    unless_refused([&] { expect_assignment(stack[base].toTensor(), stack[base + 1].toTensor()); });
    return perform();
  }
  Node node{op};
  unless_refused([&] {
    node = begin_node(op, std::span(stack).subspan(base));
    autocast_.note_arguments(node, std::span(stack).subspan(base));
  });
  try {
    WarningNotice notice(node);
    perform();
  } catch (...) {
    unless_refused([&] {
      if (node.has_effect()) {
        throw Refused(Reason::UnsupportedOperation, name_of(op) + " failed halfway");
      }
      try {
        throw;
      } catch (const c10::Error&) {
        node.error = std::current_exception();
        tape_.nodes.push_back(std::move(node));
      } catch (...) {
        throw Refused(Reason::UnsupportedOperation, name_of(op) + " raised an error of its own");
      }
    });
    throw;
  }
  unless_refused([&] { end_node(node, std::span(stack).subspan(base)); });
}

// On some GPUs, the first attention of a process reorders the backends for good. That is not the
// model's doing, so the tape goes on as if it had always been so.
void Recorder::follow_attention_order(const Node& node) {
  const auto before = tape_.modes[node.modes].attention_order;
  const auto after = Modes::current().attention_order;
  for (Modes& modes : tape_.modes) {
    if (modes.attention_order == before) modes.attention_order = after;
  }
}

void Recorder::on_hidden_read() {
  unless_refused([] { throw Refused(Reason::ReadsValues, "a tensor is turned into a number"); });
}

// The rest of the run may swap tensors, which even a weak reference forbids.
void Recorder::on_abandon() {
  if (!weight_casts_.empty()) return;
  value_of_.clear();
  tensors_.clear();
  for (Value& value : tape_.values) value.state.reset();
}

void Recorder::on_end() noexcept {
  unless_refused([&] { close_weight_casts(); });
  weight_casts_.clear();
}

// Whatever is kept of the run lies between the model's freed blocks, so that glibc can neither join
// nor reuse them. Left alone, that raises the run's peak memory and its page faults by a fifth.
void Recorder::tidy_heap() {
  if (bytes_made_ < bytes_at_sweep_ + kBytesBetweenSweeps) return;
  bytes_at_sweep_ = bytes_made_;
  forget_dead(tensors_, value_of_);
  forget_dead(storages_, storage_of_);
#ifdef __GLIBC__
  if (bytes_made_ < bytes_at_trim_ + kBytesBetweenTrims) return;
  bytes_at_trim_ = bytes_made_;
  malloc_trim(0);
#endif
}

Tape& Recorder::finish(std::span<const c10::IValue> outputs) {
  if (refusal_) throw Refused(*refusal_);
  if (const Modes now = Modes::current(); now != tape_.modes[0]) {
    throw Refused(Reason::ChangesState, "it leaves " + now.difference_from(tape_.modes[0]));
  }
  for (const c10::IValue& output : outputs) tape_.outputs.push_back(tape_argument(output));
  for_each_value(tape_.outputs, [&](ValueId id) { check_borrowed(id, /*escapes=*/true); });
  for (const at::Tensor& input : inputs_.tensors) resolve(input);
  if (tape_.reshapes_in_place && std::ranges::any_of(tape_.nodes, &Node::implicit)) {
    throw Refused(Reason::UnsupportedOperation, "`.data` is mixed with reshaping in place");
  }
  return tape_;
}

Node Recorder::begin_node(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  if (tape_.nodes.size() >= kMostNodes) {
    throw Refused(Reason::UnsupportedOperation, c10::str("more than ", kMostNodes, " operations"));
  }
  Node node{op};
  node.modes = tape_.index_of(Modes::current());
  const std::string& name = op.operator_name().name;
  if (name == "aten::lift_fresh" && !value_of_.count(arguments[0].unsafeToTensorImpl())) {
    const at::Tensor& literal = arguments[0].toTensor();
    if (!literal.is_non_overlapping_and_dense()) {
      throw Refused(Reason::UnsupportedTensor, "a strided view of an array");
    }
    node.arguments.push_back({Kind::Literal, literal.clone()});
    node.traits = traits_of(tape_, node);
    return node;
  }
  node.arguments.reserve(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {
    node.arguments.push_back(tape_argument(arguments[i]));
    const auto taped = std::span(node.arguments).last(1);
    if (taped[0].values.empty()) continue;
    const bool written = writes(op, arguments, i);
    for_each_value(taped, [&](ValueId id) {
      check_borrowed(id, written);
      if (written) node.written.push_back(id);
    });
  }
  node.traits = traits_of(tape_, node);
  if (!node.written.empty()) check_casts_unwritten(node);
  return node;
}

// Masks and grid sizes have few values and are read early, so each answer can have a binding of its
// own. A replay that gets another answer starts again, and only ATen's effects can be undone.
bool Recorder::can_guard(const Node& node, std::span<const c10::IValue> results) const {
  if (ran_custom_code_ || node.has_effect() || node.is(kReadsMetadata)) return false;
  const bool by_sizes = node.is(kSizedByValues);
  if (!by_sizes && (results.size() != 1 || !(results[0].isBool() || results[0].isInt())))
    return false;
  bool reads_any = false;
  return all_values(node.arguments,
                    [&](ValueId id) -> bool {
                      reads_any = reads_any || is_discrete_[id];
                      return is_discrete_[id] || (by_sizes && !is_whole(tape_.values[id].dtype));
                    }) &&
         reads_any;
}

void Recorder::end_node(Node& node, std::span<const c10::IValue> results) {
  const bool is_discrete =
      !node.is(kEffects) &&
      all_values(node.arguments, [&](ValueId id) -> bool { return is_discrete_[id]; });
  ran_custom_code_ |= node.is(kBarrier | kCommunicates);
  node.value_guard = can_guard(node, results);
  if (node.is(kBarrier) || node.find("query") != nullptr) follow_attention_order(node);
  const size_t known_values = tape_.values.size();
  for (const c10::IValue& result : results) node.results.push_back(tape_result(node, result));
  for (size_t id = known_values; id < is_discrete_.size(); ++id)
    is_discrete_[id] = is_discrete_[id] && is_discrete;
  if (!node.arguments.empty() && node.arguments[0].kind == Kind::Literal &&
      !results[0].toTensor().storage().resizable()) {
    borrowed_.push_back(
        {node.results[0].value(), results[0].toTensor(), node.arguments[0].constant.toTensor()});
  }
  autocast_.note_results(tape_, node);
  tape_.nodes.push_back(std::move(node));
}

Argument Recorder::tape_argument(const c10::IValue& argument) {
  if (argument.isGenerator()) {
    const auto& generators = inputs_.generators;
    const auto found = std::ranges::find(generators, argument.toGenerator());
    if (found != generators.end()) return {Kind::Generator, int64_t{found - generators.begin()}};
    if (!host_.may_hold(argument.toGenerator())) {
      throw Refused(Reason::UnguardableState, "a generator made during the call");
    }
  } else if (!argument.isTensor() && !holds_tensors(argument) && !is_plain_constant(argument)) {
    throw Refused(Reason::UnsupportedOperation, "it takes a " + argument.tagKind());
  }
  return Argument::of(argument, [&](const at::Tensor& tensor) { return resolve(tensor); });
}

Argument Recorder::tape_result(const Node& node, const c10::IValue& result) {
  if (!holds_tensors(result)) {
    const std::string& name = node.op.operator_name().name;
    if (is_wrapped_number(result)) throw Refused(Reason::UnsupportedOperation, name);
    if (!result.isNone() && !result.isTensor() && !node.value_guard && !node.is(kReadsMetadata)) {
      throw Refused(Reason::ReadsValues, name);
    }
    return Argument::of_constant(result);
  }
  return Argument::of(result, [&](const at::Tensor& tensor) { return tape_result(node, tensor); });
}

ValueId Recorder::tape_result(const Node& node, const at::Tensor& tensor) {
  if (c10::GradMode::is_enabled() && tensor.requires_grad()) {
    throw Refused(Reason::NeedsGradients,
                  "call the model under torch.no_grad() or torch.inference_mode() "
                  "(in C++, torch::NoGradGuard)");
  }
  const auto known = value_of_.find(tensor.unsafeGetTensorImpl());
  const bool is_known = known != value_of_.end();
  // A transposition counts even at sizes where it changes nothing.
  if (is_known && !node.op.hasTag(at::Tag::inplace_view) &&
      tape_.values[known->second].describes(tensor) &&
      offsets_[known->second] == tensor.storage_offset() &&
      storage_of_.count(tensor.storage().unsafeGetStorageImpl())) {
    return known->second;
  }
  if (is_known && tape_.values[known->second].origin != Origin::Result) {
    throw Refused(Reason::UnsupportedOperation, "it reshapes an argument or a weight in place");
  }
  tape_.reshapes_in_place |= is_known;
  return add_value(tensor, Origin::Result);
}

ValueId Recorder::resolve(const at::Tensor& tensor) {
  if (const auto known = value_of_.find(tensor.unsafeGetTensorImpl()); known != value_of_.end()) {
    if (!tape_.values[known->second].describes(tensor)) {
      throw Refused(Reason::ChangesState, "it changes a tensor's `requires_grad` or layout");
    }
    return known->second;
  }
  if (const char* kind = unsupported_kind(tensor)) throw Refused(Reason::UnsupportedTensor, kind);
  const auto storage = storage_of_.find(tensor.storage().unsafeGetStorageImpl());
  if (storage != storage_of_.end() && tape_.values[storage->second].origin != Origin::State) {
    return resolve_alias(tensor, storage->second);
  }
  if (!host_.may_hold(tensor)) {
    throw Refused(Reason::UnknownTensor, c10::str("one of sizes ", tensor.sizes()));
  }
  const ValueId id = add_value(tensor, Origin::State);
  tape_.values[id].state = tensor;
  tape_.values[id].slot = host_.slot_of(tensor);
  if (tape_.values[id].slot == kNoSlot) host_.pin(tensor);
  return id;
}

// `x.data` is a new tensor over the memory of a taped one, made without an operation.
ValueId Recorder::resolve_alias(const at::Tensor& tensor, ValueId storage) {
  if (tape_.values[storage].origin == Origin::Input && host_.may_hold(tensor)) {
    throw Refused(Reason::UnsupportedArgument, "it shares memory with the model's state");
  }
  for (auto id = static_cast<ValueId>(tape_.values.size()) - 1; id >= storage; --id) {
    const Value& value = tape_.values[id];
    if (value.storage != storage || offsets_[id] != tensor.storage_offset() ||
        value.dtype != tensor.scalar_type() || value.keys != tensor.key_set() ||
        !tensor.sizes().equals(value.sizes) || !tensor.strides().equals(value.strides)) {
      continue;
    }
    if (tensor.requires_grad()) break;
    tape_.guesses_aliases = true;
    return add_alias(id, tensor);
  }
  throw Refused(Reason::UnknownTensor, "a view that no operation made");
}

ValueId Recorder::add_alias(ValueId source, const at::Tensor& alias) {
  static const auto detach = c10::Dispatcher::singleton().findSchemaOrThrow("aten::detach", "");
  Node node{detach, {Argument::of_value(source)}};
  node.results.push_back(Argument::of_value(add_value(alias, Origin::Result)));
  node.modes = tape_.index_of(Modes::current());
  node.traits = traits_of(tape_, node);
  node.implicit = true;
  tape_.nodes.push_back(std::move(node));
  return tape_.nodes.back().results[0].value();
}

ValueId Recorder::add_value(const at::Tensor& tensor, Origin origin) {
  if (const char* kind = unsupported_kind(tensor)) throw Refused(Reason::UnsupportedTensor, kind);
  const auto id = static_cast<ValueId>(tape_.values.size());
  const auto [storage, is_new] = storage_of_.emplace(tensor.storage().unsafeGetStorageImpl(), id);
  note_device(tensor.device());
  if (is_new) storages_.push_back(tensor.storage().getWeakStorageImpl());
  if (is_new && origin == Origin::Result && tensor.is_cpu() && tensor.storage().data() != nullptr)
    bytes_made_ += tensor.nbytes();
  tape_.values.push_back({Metadata::of(tensor), origin, storage->second, {}});
  is_discrete_.push_back(is_whole(tensor.scalar_type()));
  offsets_.push_back(tensor.storage_offset());
  tensors_.emplace_back(tensor.getIntrusivePtr());
  value_of_[tensor.unsafeGetTensorImpl()] = id;
  return id;
}

// A replay has only the copy, so the owner must neither change the memory nor see it change.
void Recorder::check_borrowed(ValueId id, bool escapes) const {
  for (const Borrowed& borrowed : borrowed_) {
    if (tape_.values[id].storage != tape_.values[borrowed.value].storage) continue;
    if (escapes || !same_constant(borrowed.tensor, borrowed.copy)) {
      throw Refused(Reason::UnguardableState, "memory that a tensor shares with an array");
    }
  }
}

}  // namespace polytrace::trace
