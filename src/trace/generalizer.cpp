#include "trace/generalizer.h"

#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "log/log.h"

namespace polytrace::trace {
namespace {

using guards::Expr;
using Kind = Argument::Kind;

constexpr int kMostPassesWithFreeSizes = 8;

Shape constant_shape(const Metadata& metadata) {
  return {metadata.sizes.begin(), metadata.sizes.end()};
}

// PyTorch's own tools run such an operator on tensors without data. One in C++ is registered under
// the same key if it names none, and may read a data pointer.
bool is_composed_in_python(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) &&
         op.dumpState().find("unboxed") == std::string::npos;
}

// A meta kernel has no values to look at, so if one gives the real sizes they depend on none.
bool sizes_follow_from_metadata(const Tape& tape, const Node& node,
                                std::span<const at::Generator> generators) {
  // Any other kernel of a custom operator is its real code, which must not run a second time.
  if (node.is(kBarrier | kCommunicates) &&
      !node.op.hasKernelForDispatchKey(c10::DispatchKey::Meta) && !is_composed_in_python(node.op)) {
    return false;
  }
  const auto on_meta = [&](ValueId id) {
    const Value& value = tape.values[id];
    return at::empty_strided(value.sizes, value.strides, at::dtype(value.dtype).device(at::kMeta));
  };
  torch::jit::Stack stack;
  bool takes_tensors = false;
  for (const Argument& argument : node.arguments) {
    takes_tensors |= !argument.values.empty();
    c10::IValue value = materialize(argument, generators, on_meta);
    if (value.isGenerator()) value = {};
    stack.push_back(value.isDevice() ? c10::Device(at::kMeta) : std::move(value));
  }
  if (!takes_tensors) return true;
  try {
    const c10::NoGradGuard no_grad;
    node.op.callBoxed(stack);
  } catch (const std::exception&) {
    return false;
  }
  return std::ranges::equal(
      stack, node.results, [&](const c10::IValue& got, const Argument& taped) {
        return taped.values.empty() ||
               std::ranges::equal(tensors_in(got), taped.values,
                                  [&](const at::Tensor& t, ValueId id) {
                                    return id == kNoValue ||
                                           (t.defined() && t.sizes().equals(tape.values[id].sizes));
                                  });
      });
}

template <class Impl>
c10::SymNode symbol_behind(const Impl& impl, const at::Tensor& wrapped_number, Host& host) {
  if constexpr (requires { impl.symbolic_wrapped_number(); }) {
    return c10::SymNode::reclaim_copy(impl.symbolic_wrapped_number());
  } else {
    return host.symbol_behind(wrapped_number);  // older PyTorch tells Python alone
  }
}

}  // namespace

Generalizer::Generalizer(Tape& tape, const Inputs& inputs, Host& host)
    : tape_(tape), inputs_(inputs), host_(host), proxies_(tape.values.size()) {
  std::vector<int64_t> sizes;
  for (const Value& value : tape.values) {
    Shape shape = constant_shape(value);
    for (size_t dim = 0; value.origin == Value::Origin::Input && dim < shape.size(); ++dim) {
      shape[dim] = Expr::symbol(static_cast<int>(sizes.size()));
      sizes.push_back(value.sizes[dim]);
    }
    found_.shapes.push_back(std::move(shape));
  }
  reads_->symbol_count = static_cast<int>(sizes.size());
  reads_->guards =
      std::make_shared<PassGuards>(std::move(sizes), [locate = locate_] { return (*locate)(); });
  *locate_ = [&host] { return host.locate(); };
}

Generalizer::~Generalizer() {
  *locate_ = [] { return std::string(); };
}

void Generalizer::pin_everything(const std::string& source) {
  const auto locate = std::exchange(*locate_, [&] { return source; });
  reads_->pin_everything();
  *locate_ = locate;
}

void Generalizer::pin(std::span<const Pin> pins) {
  const auto locate = *locate_;
  for (const Pin& pin : pins) {
    *locate_ = [&] { return pin.source; };
    guards().pin(Expr::symbol(pin.symbol));
  }
  *locate_ = locate;
}

Generalization Generalizer::run(RunWithoutData model) {
  std::vector<at::Tensor> stand_ins;
  stand_ins.reserve(tape_.input_count);
  for (size_t id = 0; id < tape_.input_count; ++id) stand_ins.push_back(proxy_for(id));
  try {
    std::vector<c10::IValue> outputs;
    {
      const Interception interception(*this);
      outputs = model(stand_ins);
    }
    return conclude(outputs);
  } catch (const std::exception&) {
    if (refusal_) throw Refused(*refusal_);
    throw;
  }
}

void Generalizer::on_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  TORCH_CHECK(!refusal_, "the pass without data has failed");
  if (announces_data_assignment(op)) return allow_assignment(op, stack);
  const size_t base = stack.size() - op.schema().arguments().size();
  const Node& node = step(op, std::span(stack).subspan(base));
  if (node.error) std::rethrow_exception(node.error);
  if (node.casts_weight) return cast_weight(node, stack);
  stack.resize(base);
  for (const Argument& result : node.results) {
    stack.push_back(materialize(result, {}, [&](ValueId id) { return proxy_for(id); }));
  }
}

const Node& Generalizer::step(const c10::OperatorHandle& op, std::span<const c10::IValue> given) {
  skip_implicit_nodes();
  if (next_ == tape_.nodes.size() || current().op != op) mismatch("it went on to " + name_of(op));
  const Node& node = current();
  if (Modes::current() != tape_.modes[node.modes]) mismatch("other modes for " + name_of(op));
  const auto arguments = match(given, node.arguments);
  if (node.error) {
    reads_->pin_everything();
    reads_->read_strides = true;
  } else {
    try {
      derive_shapes(node, arguments);
    } catch (const std::logic_error& error) {
      mismatch(name_of(op) + ": " + error.what());
    }
    if (tape_.reshapes_in_place) follow_reshape(node, given);
  }
  ++next_;
  return node;
}

void Generalizer::on_hidden_read() {
  refuse(Reason::ReadsValues, "a tensor is turned into a number");
}

void Generalizer::on_end() noexcept {
  for (const WeightCast& swap : weight_casts_) swap.end();
}

// The model may catch the error, so the refusal is also kept.
void Generalizer::refuse(Reason reason, std::string detail) {
  const Refusal refusal{reason, std::move(detail), host_.locate()};
  if (!refusal_) refusal_ = refusal;
  TORCH_CHECK(false, refusal.text());
}

void Generalizer::mismatch(std::string detail) { refuse(Reason::NotRepeatable, std::move(detail)); }

// A weight cannot be given a stand-in, so its wider copy is a real one.
void Generalizer::cast_weight(const Node& cast, torch::jit::Stack& stack) {
  const size_t base = stack.size() - cast.arguments.size();
  const at::Tensor weight = stack[base].toTensor();
  if (Proxy::of(weight) != nullptr) mismatch("it casts something else");
  const ValueId from = cast.arguments[0].value();
  const ValueId to = cast.results[0].value();
  WeightCast* swap = find_cast(weight_casts_, weight);
  if (swap == nullptr) swap = &weight_casts_.emplace_back(WeightCast::of(weight, from, to));
  if (from == swap->state) {
    cast.op.callBoxed(stack);
  } else {
    stack.resize(base);
    stack.emplace_back(swap->original.tensor_data());
  }
  const at::Tensor& result = stack.back().toTensor();
  cast_memory_.emplace(to, result.storage().getWeakStorageImpl());
  proxies_[to].emplace(result.getIntrusivePtr());
}

void Generalizer::allow_assignment(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const at::Tensor& weight = stack[stack.size() - 2].toTensor();
  const at::Tensor& source = stack.back().toTensor();
  const bool was_cast = next_ > 0 && tape_.nodes[next_ - 1].casts_weight &&
                        find_cast(weight_casts_, weight) != nullptr &&
                        is_weight_cast(source, tape_.nodes[next_ - 1].results[0].value());
  if (Proxy::of(weight) != nullptr ||
      !(was_cast ||
        (Proxy::of(source) == nullptr && same_view(weight.tensor_data(), source.tensor_data())))) {
    mismatch("it assigns something else to a tensor's `.data`");
  }
  op.callBoxed(stack);
}

bool Generalizer::is_weight_cast(const at::Tensor& tensor, ValueId id) const {
  const Value& value = tape_.values[id];
  const auto memory = cast_memory_.find(value.storage);
  return memory != cast_memory_.end() && Proxy::of(tensor) == nullptr && tensor.has_storage() &&
         tensor.storage().unsafeGetStorageImpl() == memory->second._unsafe_get_target() &&
         tensor.sizes().equals(value.sizes) && tensor.strides().equals(value.strides);
}

void Generalizer::skip_implicit_nodes() {
  for (const Value& value : std::span(tape_.values).subspan(proxies_.size()))
    found_.shapes.push_back(constant_shape(value));
  proxies_.resize(tape_.values.size());
  for (; next_ < tape_.nodes.size() && current().implicit; ++next_) {
    found_.shapes[current().results[0].value()] = found_.shapes[current().arguments[0].value()];
    alias_nodes_.emplace(current().results[0].value(), next_);
  }
}

// The same object for the same value, so that `x.to(x.dtype) is x` as in a real run.
at::Tensor Generalizer::proxy_for(size_t id, const at::Tensor& real) {
  const Value& value = tape_.values[id];
  if (value.origin == Value::Origin::State) return value.state;
  if (const std::optional<WeakTensor>& known = proxies_[id]) {
    if (auto alive = known->lock()) return at::Tensor(std::move(alive));
  }
  at::Tensor proxy = Proxy::make(static_cast<ValueId>(id), value, found_.shapes[id], reads_, real);
  proxies_[id].emplace(proxy.getIntrusivePtr());
  return proxy;
}

void Generalizer::follow_reshape(const Node& node, std::span<const c10::IValue> arguments) {
  if (node.written.empty() || node.results.empty()) return;
  const ValueId result = node.results[0].value();
  if (result == kNoValue || proxies_[result] || result == node.written[0]) return;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (node.arguments[i].value() != node.written[0]) continue;
    Proxy* proxy = Proxy::of(arguments[i].toTensor());
    if (proxy == nullptr) mismatch("it reshapes a weight in place");
    proxy->become(result, tape_.values[result], found_.shapes[result]);
    proxies_[result].emplace(arguments[i].toTensor().getIntrusivePtr());
    return;
  }
}

std::vector<rules::SymbolicArgument> Generalizer::match(std::span<const c10::IValue> given,
                                                        std::span<const Argument> taped) {
  if (given.size() != taped.size()) mismatch("it returned something else");
  std::vector<rules::SymbolicArgument> arguments(given.size());
  for (size_t i = 0; i < given.size(); ++i) {
    if (!match(given[i], taped[i], i, arguments[i])) {
      mismatch(next_ == tape_.nodes.size()
                   ? c10::str("output ", i, " differs")
                   : c10::str("argument ", i, " of ", name_of(current().op), " differs"));
    }
  }
  return arguments;
}

bool Generalizer::match(const c10::IValue& given, const Argument& taped, size_t position,
                        rules::SymbolicArgument& symbolic) {
  if (taped.kind == Kind::Generator) {
    return given.isGenerator() && given.toGenerator() == inputs_.generators[taped.constant.toInt()];
  }
  if (taped.kind == Kind::Literal) {
    return !Proxy::of(given.toTensor()) && same_constant(given, taped.constant);
  }
  if (taped.kind == Kind::Constant)
    return match_constant(given, taped.constant, position, symbolic);
  return std::ranges::equal(tensors_in(given), taped.values, [&](const at::Tensor& t, ValueId id) {
    symbolic.tensors.emplace_back();
    if (id == kNoValue || !t.defined()) return id == kNoValue && !t.defined();
    if (!stands_for(t, id)) return false;
    symbolic.tensors.back() = {found_.shapes[id], tape_.values[id].dtype};
    return true;
  });
}

bool Generalizer::stands_for(const at::Tensor& tensor, ValueId id) {
  const Proxy* proxy = Proxy::of(tensor);
  const Value& value = tape_.values[id];
  if (is_weight_cast(tensor, id)) {
    proxies_[id].emplace(tensor.getIntrusivePtr());
    return true;
  }
  if (proxy == nullptr) return value.state.defined() && same_view(tensor, value.state);
  if (!proxy->belongs_to(*reads_)) return false;
  const auto alias = alias_nodes_.find(id);
  if (alias == alias_nodes_.end()) return !proxy->is_alias() && proxy->id() == id;
  proxies_[id].emplace(tensor.getIntrusivePtr());
  // The recorder may have chosen another view, which is the same memory in this call alone.
  tape_.nodes[alias->second].arguments[0] = Argument::of_value(proxy->id());
  found_.shapes[id] = found_.shapes[proxy->id()];
  const Value& source = tape_.values[proxy->id()];
  return proxy->is_alias() && source.storage == value.storage && source.sizes == value.sizes;
}

bool Generalizer::match_constant(const c10::IValue& given, const c10::IValue& taped,
                                 size_t position, rules::SymbolicArgument& symbolic) {
  if (is_wrapped_number(taped)) {
    symbolic.tensors.emplace_back(rules::SymbolicTensor{{}, taped.toTensor().scalar_type()});
  } else if (!taped.isTensor()) {
    symbolic.value = taped;
  }
  if (!taped.isList()) return match_element(given, taped, {next_, position, 0, {}}, symbolic);
  if (!given.isList() || given.toListRef().size() != taped.toListRef().size()) return false;
  for (size_t i = 0; i < taped.toListRef().size(); ++i) {
    const SizeUse use{next_, position, i, {}};
    if (!match_element(given.toListRef()[i], taped.toListRef()[i], use, symbolic)) return false;
  }
  return true;
}

bool Generalizer::match_element(const c10::IValue& given, const c10::IValue& taped, SizeUse use,
                                rules::SymbolicArgument& symbolic) {
  const auto number = number_in(taped);
  c10::SymNode node = symbol_in(given);
  if (auto& plain = reads_->guards->plain_argument;
      plain && use.node < tape_.nodes.size() &&
      current().op.schema().arguments()[use.argument].name() == plain->first) {
    const c10::SymInt size = to_sym_int(plain->second, reads_->guards);
    plain.reset();
    if (size.is_heap_allocated()) node = size.toSymNode();
  }
  if (!node) {
    if (number) symbolic.numbers.push_back(Expr::constant(*number));
    return !(given.isTensor() && given.toTensor().defined() && !is_wrapped_number(given)) &&
           same_constant(given, taped);
  }
  const auto expr = expression_of(*host_.unwrap(node));
  if (!expr || !number || guards().peek(*expr) != *number) return false;
  symbolic.numbers.push_back(*expr);
  use.expr = *expr;
  found_.size_uses.push_back(std::move(use));
  return true;
}

c10::SymNode Generalizer::symbol_in(const c10::IValue& value) const {
  if (value.isSymInt() && value.toSymInt().is_heap_allocated()) return value.toSymInt().toSymNode();
  if (value.isSymFloat()) return value.toSymFloat().toSymNodeImpl();
  if (value.isSymBool()) return value.toSymBool().toSymNodeImpl();
  if (!is_wrapped_number(value)) return {};
  return symbol_behind(*value.unsafeToTensorImpl(), value.toTensor(), host_);
}

void Generalizer::derive_shapes(const Node& node,
                                std::span<const rules::SymbolicArgument> arguments) {
  if (!node.arguments.empty() && node.arguments[0].kind == Kind::Literal) return;
  std::vector<ValueId> results;
  for_each_value(node.results, [&](ValueId id) { results.push_back(id); });
  auto shapes = rules::result_shapes(node.op.schema(), arguments, guards());
  if (shapes && agree(*shapes, results)) {
    for (size_t i = 0; i < results.size(); ++i) {
      if (proxies_[results[i]] || tape_.values[results[i]].state.defined()) {
        keep_shape(results[i], (*shapes)[i]);
      } else {
        found_.shapes[results[i]] = std::move((*shapes)[i]);
      }
    }
    return;
  }
  if (log::debugging()) log::debug("no shape rule for " + name_of(node.op) + ": pinning its sizes");
  for (const rules::SymbolicArgument& argument : arguments) {
    for (const Expr& number : argument.numbers) guards().pin(number);
    for (const auto& tensor : argument.tensors) {
      if (!tensor) continue;
      for (const Expr& size : tensor->shape) guards().pin(size);
    }
  }
  const bool fresh = std::ranges::any_of(results, [&](ValueId id) {
    return std::ranges::find(node.written, id) == node.written.end();
  });
  // An `out=` argument is resized to fit, so being written does not prove that its size is fixed.
  const bool resizes = std::ranges::any_of(node.op.schema().arguments(), &c10::Argument::is_out);
  if ((fresh || resizes) && !node.value_guard &&
      !sizes_follow_from_metadata(tape_, node, inputs_.generators)) {
    refuse(Reason::SizeDependsOnValues, name_of(node.op));
  }
}

// The operation returned a tensor that it was given, as `flatten` does when there is nothing to
// do.
void Generalizer::keep_shape(ValueId id, const Shape& derived) {
  for (size_t dim = 0; dim < derived.size(); ++dim) {
    if (derived[dim] != found_.shapes[id][dim]) {
      guards().decide(eq(derived[dim], found_.shapes[id][dim]));
    }
  }
}

bool Generalizer::agree(const std::vector<Shape>& shapes,
                        const std::vector<ValueId>& results) const {
  return std::ranges::equal(shapes, results, [&](const Shape& shape, ValueId id) {
    return std::ranges::equal(shape, tape_.values[id].sizes, [&](const Expr& expr, int64_t size) {
      return guards().peek(expr) == guards::Number(size);
    });
  });
}

Generalization Generalizer::conclude(std::span<const c10::IValue> outputs) {
  if (refusal_) throw Refused(*refusal_);
  skip_implicit_nodes();
  if (next_ != tape_.nodes.size()) mismatch("it stopped before " + name_of(current().op));
  match(outputs, tape_.outputs);
  for (SizeUse& use : found_.size_uses) use.expr = guards().substitute(use.expr);
  std::erase_if(found_.size_uses,
                [](const SizeUse& use) { return use.expr.as_constant().has_value(); });
  found_.guards = guards().guards();
  found_.layout_reads = reads_->layout_reads;
  found_.read_strides = reads_->read_strides;
  return std::move(found_);
}

Generalization generalize(Tape& tape, const Inputs& inputs, Host& host, RunWithoutData run) {
  std::string source;
  std::vector<Pin> pins;
  for (int pass = 0; pass < kMostPassesWithFreeSizes; ++pass) {
    Generalizer generalizer(tape, inputs, host);
    generalizer.pin(pins);
    try {
      return generalizer.run(run);
    } catch (const Refused& refused) {
      if (refused.refusal.reason == Reason::SizeDependsOnValues) throw;
      log::debug(std::string("symbolic sizes failed, so some are pinned: ") + refused.what());
      source = refused.refusal.source;
    }
    const std::vector<Pin>& wanted = generalizer.reads().guards->wanted_plain;
    if (wanted.empty()) break;
    pins.insert(pins.end(), wanted.begin(), wanted.end());
  }
  Generalizer plain(tape, inputs, host);
  plain.pin_everything(source);
  return plain.run(run);
}

}  // namespace polytrace::trace
