#include "follow/follower.h"

#include <ATen/TensorUtils.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/strides.h>

#include <algorithm>
#include <cstring>

#include "backends/cpu/scratch.h"
#include "log/log.h"
#include "passes/passes.h"
#include "trace/autocast_cache.h"

namespace polytrace::follow {
namespace {

using ir::Argument;
using ir::ValueId;

// A copy costs its bytes, and the end of a segment those of its live stand-ins, a few times over.
constexpr size_t kBytesAlwaysCopied = size_t{1} << 20;
constexpr size_t kCopiedForALiveByte = 2;
// From here on, fresh pages would cost more than the copy.
constexpr size_t kBytesForTheArena = size_t{64} << 10;
// What a segment keeps alive of tensors that eager would have freed by then.
constexpr size_t kBytesAlwaysKept = size_t{64} << 20;
constexpr size_t kLargestInputsKept = 8;

// The model has entered a mode, a transform or a tracer of someone else's.
bool is_under_another_tool(const c10::impl::LocalDispatchKeySet& at_start) {
  const c10::DispatchKeySet added = c10::impl::tls_local_dispatch_key_set().included_ -
                                    at_start.included_ - c10::default_included_set;
  return !(added - trace::Interception::keys()).empty();
}

bool is_transposed_matrix(const at::Tensor& tensor) {
  return tensor.dim() == 2 && tensor.stride(0) == 1 && tensor.stride(1) == tensor.size(0) &&
         !tensor.is_contiguous();
}

bool looks_like_a_weight(const at::Tensor& tensor, const c10::Argument& formal) {
  return tensor.requires_grad() || formal.name() == "weight" || formal.name() == "bias" ||
         is_transposed_matrix(tensor);
}

at::Tensor copy_of(const at::Tensor& tensor) {
  const at::Tensor span = ir::span_of(tensor);
  const at::Tensor copy = span.is_cpu() && span.nbytes() > kBytesForTheArena
                              ? at::from_blob(cpu::allocate_block(span.nbytes()), span.sizes(),
                                              cpu::release_block, span.options())
                                    .copy_(span)
                              : span.clone();
  return copy.as_strided(tensor.sizes(), tensor.strides());
}

bool is_still_like(const at::Tensor& tensor, const at::Tensor& copy) {
  return tensor.is_cpu() &&
         std::memcmp(tensor.const_data_ptr(), copy.const_data_ptr(), copy.storage().nbytes()) == 0;
}

}  // namespace

// One operation, described by values of the segment that go again unless it is committed.
struct Follower::Step {
  struct NewRead {
    ValueId id;     // as the operation knows it
    ValueId input;  // the same, unless the segment transposes it
    at::Tensor tensor;
    bool is_copied;
    bool is_cast;
  };

  std::span<const c10::IValue> arguments;
  ir::Node node;
  size_t first_new_value;
  c10::SmallVector<NewRead, 4> reads;
  c10::SmallVector<const c10::TensorImpl*, 2> casts;  // autocast's, which the model cannot reach
  bool is_short_of_room = false;
  bool is_plain = true;  // its arguments can be part of a program
  bool reads_stand_in = false;
  bool writes = false;
  bool writes_what_is_read = false;
  bool hands_back_argument = false;
};

Follower::Follower(trace::Host& host, trace::Recorder& recorder,
                   std::shared_ptr<const Precedents> precedents, Runner runner, bool is_familiar)
    : host_(host),
      recorder_(recorder),
      precedents_(std::move(precedents)),
      runner_(std::move(runner)),
      surroundings_{ir::Modes::current(), c10::impl::tls_local_dispatch_key_set(), host.detach()},
      is_familiar_(is_familiar) {
  begin_segment();
}

Follower::~Follower() {
  const auto lock = segment_->lock();
  segment_->runner = nullptr;
}

void Follower::begin_segment() {
  reads_.clear();
  memory_read_.clear();
  room_.forget();
  bytes_kept_ = largest_kept_ = 0;
  segment_ = std::make_shared<Segment>(surroundings_, &runner_);
  segment_->program.feeds_unknown_code = !is_familiar_;
}

void Follower::on_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (bytes_kept_ > std::max(kBytesAlwaysKept, kLargestInputsKept * largest_kept_))
    segment_->run(&host_);
  auto segment = segment_;
  auto lock = segment->lock();
  if (segment->has_run()) {
    lock.unlock();
    begin_segment();
    segment = segment_;
    lock = segment->lock();
  }
  const Inspection inspection(segment.get());
  recorder_.record(op, stack, [&] { perform(op, stack); });
}

void Follower::on_abandon() {
  precedents_ = nullptr;
  try {
    segment_->run();
  } catch (const std::exception& error) {
    log::debug(error.what());  // The first use of a stand-in raises it again.
  }
  reads_.clear();
  recorder_.on_abandon();
}

void Follower::finish() {
  if (!is_familiar_) {
    const auto lock = segment_->lock();
    segment_->program.feeds_unknown_code = passes::quantizes_activations(recorder_.tape());
  }
  segment_->run(&host_);
  reads_.clear();
}

void Follower::perform(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  Step step{
      std::span(stack).last(op.schema().arguments().size()), {op}, segment_->program.values.size()};
  describe(step);
  // Ranks must round alike, whatever each has in its cache.
  if (recorder_.refusal() || step.node.is(ir::kCommunicates)) precedents_ = nullptr;
  if (step.is_plain && precedents_ && (take_view(step, stack) || try_to_put_off(step, stack)))
    return;
  if (step.is_plain && precedents_) notice_new_operator(step.node);
  roll_back(step);
  run_now(step, stack);
}

void Follower::notice_new_operator(const ir::Node& node) {
  if (node.is(ir::kReadsMetadata | ir::kView) ||
      ir::all_values(node.arguments, [](ValueId) { return false; }) ||
      has_been_met(segment_->program, node, *precedents_)) {
    return;
  }
  is_familiar_ = false;
  lacked_precedents_ = segment_->program.feeds_unknown_code = true;
}

void Follower::run_now(const Step& step, torch::jit::Stack& stack) {
  const ir::Node& node = step.node;
  const bool may_do_anything = !step.is_plain || node.is(ir::kBarrier | ir::kCommunicates) ||
                               trace::announces_data_assignment(node.op);
  const bool computes = !step.hands_back_argument && !node.is(ir::kReadsMetadata | ir::kView);
  if ((may_do_anything || step.is_short_of_room || step.writes_what_is_read ||
       (step.reads_stand_in && computes)) &&
      !segment_->program.nodes.empty()) {
    if (log::debugging()) log::debug("what was put off runs before " + ir::name_of(node.op));
    segment_->program.feeds_unknown_code |= node.is(ir::kBarrier);
    segment_->run(&host_);
    reads_.clear();
  }
  if (computes) room_.forget();
  run_at_once_ += static_cast<int>(computes);
  // Should it want a stand-in's data after all, it gets them.
  const Inspection none(nullptr);
  node.op.callBoxed(stack);
}

void Follower::describe(Step& step) {
  ir::Program& program = segment_->program;
  ir::Node& node = step.node;
  step.is_plain = !is_under_another_tool(surroundings_.keys) && segment_->is_on_its_stream();
  node.arguments.reserve(step.arguments.size());
  for (size_t i = 0; i < step.arguments.size(); ++i) {
    const c10::IValue& given = step.arguments[i];
    const Argument& argument =
        node.arguments.emplace_back(Argument::of(given, [&](const at::Tensor& tensor) {
          return value_of(tensor, node.op.schema().arguments()[i], step);
        }));
    if (argument.kind == Argument::Kind::Constant) {
      step.is_plain &= given.isTensor() || given.isGenerator() || ir::is_plain_constant(given);
    } else if (step.is_plain && ir::writes(node.op, step.arguments, i)) {
      step.writes = true;
      node.written.append(argument.values.begin(), argument.values.end());
      // Borrowed memory may be known under another name too.
      for (const at::Tensor& tensor : ir::tensors_in(given)) {
        if (!tensor.defined()) continue;
        const c10::Storage& memory = tensor.storage();
        step.writes_what_is_read |= StandIn::of(tensor) != nullptr || !memory.resizable() ||
                                    memory_read_.count(memory.unsafeGetStorageImpl()) != 0;
      }
    }
  }
  if (!step.is_plain) return;
  node.modes = program.index_of(ir::Modes::current());
  node.traits = traits_of(program, node);
}

ValueId Follower::value_of(const at::Tensor& tensor, const c10::Argument& formal, Step& step) {
  if (const StandIn* stand_in = StandIn::of(tensor); stand_in && stand_in->segment == segment_) {
    step.reads_stand_in = true;
    step.is_plain &= !tensor.requires_grad();
    return stand_in->id;
  }
  ir::Program& program = segment_->program;
  if (const auto known = reads_.find(tensor.unsafeGetTensorImpl()); known != reads_.end()) {
    const Read& read = known->second;
    if (program.values[read.id].describes(tensor) &&
        (!read.copy.defined() || is_still_like(tensor, read.copy))) {
      return read.id;
    }
  }
  if (ir::unsupported_kind(tensor) != nullptr) {
    step.is_plain = false;
    return ir::kNoValue;
  }

  // A pointer or an array may change its values before the segment runs.
  const bool is_cast = std::ranges::count(step.casts, tensor.unsafeGetTensorImpl()) != 0;
  const bool is_weight = looks_like_a_weight(tensor, formal);
  const bool is_copied =
      !is_cast && ((host_.has_pointers() && tensor.is_cpu()) || host_.is_exposed(tensor));

  const ValueId input = program.add_value(ir::Metadata::of(tensor));
  step.is_plain &= !program.values[input].is_lazy();
  program.values[input].origin =
      is_weight && !is_copied ? ir::Value::Origin::State : ir::Value::Origin::Input;
  ValueId id = input;
  // The rewrites know a linear layer by its weight's transposition.
  if (is_transposed_matrix(tensor)) {
    id = program.add_value(ir::Metadata::of(tensor));
    program.values[id].storage = input;
    std::ranges::reverse(program.values[input].sizes);
    std::ranges::reverse(program.values[input].strides);
  }
  step.reads.push_back({id, input, tensor, is_copied, is_cast});
  return id;
}

// PyTorch's own code makes a view, since that reads no data.
bool Follower::take_view(Step& step, torch::jit::Stack& stack) {
  ir::Program& program = segment_->program;
  const ir::Node& node = step.node;
  if (!node.is(ir::kView) || !node.is(ir::kCapturable) || step.writes ||
      node.op.hasTag(at::Tag::inplace_view) || node.arguments[0].value() == ir::kNoValue) {
    return false;
  }
  const at::Tensor source = step.arguments[0].toTensor();
  const StandIn* stand_in = StandIn::of(source);
  // A stand-in made outside inference mode would not be an inference tensor, as this view is.
  if (stand_in == nullptr || (source.is_inference() && !c10::InferenceMode::is_enabled()))
    return false;
  if (node.is(ir::kCopiesIfItMust)) {
    const auto sizes = result_sizes(program, node);
    if (!sizes) return false;
    const c10::DimVector& wanted = sizes->front();
    if (!at::detail::computeStride(source.sizes(), source.strides(), wanted)) {
      stack.resize(stack.size() - step.arguments.size());
      commit(step);
      const ValueId id = program.add_value(
          {wanted, c10::contiguous_strides(wanted), source.scalar_type(), source.device()});
      program.nodes.back().results = {Argument::of_value(id)};
      stack.emplace_back(StandIn::make(segment_, id));
      return true;
    }
  }

  try {
    node.op.callBoxed(stack);
  } catch (...) {
    roll_back(step);
    throw;
  }
  if (stack.back().isTensor() && stack.back().toTensor().is_same(source)) {
    roll_back(step);
    return true;
  }
  commit(step);
  std::vector<at::Tensor> views;
  program.nodes.back().results = {Argument::of(stack.back(), [&](const at::Tensor& view) {
    const ValueId id = program.add_value(ir::Metadata::of(view));
    program.values[id].storage = program.values[stand_in->id].storage;
    views.push_back(StandIn::like(view, *stand_in, id));
    return id;
  })};
  stack.back() = stack.back().isTensor() ? c10::IValue(views[0]) : c10::IValue(views);
  return true;
}

// PyTorch refuses some writes to memory that the operation also reads.
bool Follower::writes_only_to_a_stand_in(const Step& step) const {
  const ir::Program& program = segment_->program;
  const ValueId target = step.node.arguments[0].value();
  return step.node.written.size() == 1 && target != ir::kNoValue &&
         step.node.written[0] == target && StandIn::of(step.arguments[0].toTensor()) != nullptr &&
         (!step.arguments[0].toTensor().is_inference() || c10::InferenceMode::is_enabled()) &&
         ir::all_values(std::span(step.node.arguments).subspan(1), [&](ValueId id) {
           return program.values[id].storage != program.values[target].storage;
         });
}

bool Follower::try_to_put_off(Step& step, torch::jit::Stack& stack) {
  ir::Program& program = segment_->program;
  if (step.writes && !writes_only_to_a_stand_in(step)) return false;
  Prediction prediction = predict(program, step.node, *precedents_);
  lacked_precedents_ |= prediction.kind == Prediction::Kind::Unprecedented;
  step.hands_back_argument = !step.writes && prediction.kind == Prediction::Kind::FirstArgument;
  if (prediction.kind != (step.writes ? Prediction::Kind::FirstArgument : Prediction::Kind::New))
    return false;

  size_t result_bytes = step.writes ? bytes_of(program[step.node.arguments[0]]) : 0;
  for (const ir::Metadata& result : prediction.results) result_bytes += bytes_of(result);
  const size_t live_bytes = segment_->live_bytes() + result_bytes;
  const c10::Device device =
      step.writes ? program[step.node.arguments[0]].device : prediction.results[0].device;
  step.is_short_of_room = !room_.is_left_for(device, result_bytes, live_bytes + bytes_kept_);
  if (step.is_short_of_room ||
      (!step.writes && !take_cached_casts(step, prediction.results[0], stack)))
    return false;

  size_t copied_bytes = 0;
  for (const Step::NewRead& read : step.reads)
    copied_bytes += read.is_copied ? read.tensor.nbytes() : 0;
  const bool ends_segment =
      copied_bytes > std::max(kBytesAlwaysCopied, kCopiedForALiveByte * live_bytes);
  for (Step::NewRead& read : step.reads) read.is_copied &= !ends_segment;

  ++put_off_;
  stack.resize(stack.size() - step.arguments.size() + (step.writes ? 1 : 0));
  commit(step);
  ir::Node& node = program.nodes.back();
  if (step.writes) {
    node.results = {node.arguments[0]};
    const at::Tensor& target = stack.back().toTensor();
    if (!target.is_inference()) target.unsafeGetTensorImpl()->bump_version();
  }
  for (ir::Metadata& result : prediction.results) {
    node.results.push_back(Argument::of_value(program.add_value(std::move(result))));
    stack.emplace_back(StandIn::make(segment_, node.results.back().value()));
  }
  if (ends_segment) {
    segment_->run(&host_);
    reads_.clear();
  }
  return true;
}

// What autocast has kept may be stale, and may be dropped before the segment runs. False if there
// is no telling which casts the operation would use.
bool Follower::take_cached_casts(Step& step, const ir::Metadata& result, torch::jit::Stack& stack) {
  const auto is_cacheable = [](const c10::IValue& argument) {
    return argument.isTensor() && trace::is_cacheable(argument.toTensor());
  };
  if (std::ranges::none_of(step.arguments, is_cacheable)) return true;
  const trace::Casts casts = trace::casts_of(step.node, result);
  if (casts == trace::Casts::Nothing || !trace::autocast_keeps_casts()) return true;
  if (casts == trace::Casts::Unknown) return false;

  roll_back(step);
  step = {step.arguments, {step.node.op}, step.first_new_value};
  for (c10::IValue& argument : std::span(stack).last(step.arguments.size())) {
    if (!is_cacheable(argument)) continue;
    argument = trace::cached_cast(argument.toTensor());
    step.casts.push_back(argument.unsafeToTensorImpl());
  }
  describe(step);
  return true;
}

void Follower::commit(Step& step) {
  static const c10::OperatorHandle kTranspose = ir::find_operator("t");
  ir::Program& program = segment_->program;
  for (const Step::NewRead& read : step.reads) {
    const at::Tensor copy = read.is_copied ? copy_of(read.tensor) : at::Tensor();
    const at::Tensor& given = read.is_copied ? copy : read.tensor;
    segment_->add_input(read.id == read.input ? given : given.t());
    if (read.id != read.input) {
      ir::Node& transposition = program.nodes.emplace_back(
          ir::Node{kTranspose, {Argument::of_value(read.input)}, {Argument::of_value(read.id)}});
      transposition.modes = step.node.modes;
      transposition.traits = traits_of(program, transposition);
    }
    reads_[read.tensor.unsafeGetTensorImpl()] = {read.id, read.tensor, copy};
    // The caller's autocast block holds its casts anyway.
    if (read.is_cast ? step.node.modes != 0 : read.is_copied || !host_.may_hold(read.tensor)) {
      bytes_kept_ += read.tensor.nbytes();
      largest_kept_ = std::max(largest_kept_, read.tensor.nbytes());
    }
    if (!read.is_copied) memory_read_.insert(read.tensor.storage().unsafeGetStorageImpl());
  }
  program.nodes.push_back(std::move(step.node));
}

void Follower::roll_back(const Step& step) {
  segment_->program.values.resize(step.first_new_value);
}

}  // namespace polytrace::follow
