#include "follow/follower.h"

#include <ATen/TensorUtils.h>
#include <c10/util/strides.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "backends/cuda/driver.h"
#include "log/log.h"

namespace polytrace::follow {
namespace {

using ir::Argument;
using ir::ValueId;

// A larger weight costs too much to copy in every call.
constexpr size_t kLargestCopiedWeight = size_t{64} << 10;
// Nor is an operation worth a copy of an argument that is this much larger than its results.
constexpr size_t kMostCopiedForAResult = 16;
// What a segment keeps alive of tensors that eager would have freed by then.
constexpr size_t kBytesAlwaysKept = size_t{64} << 20;
constexpr size_t kLargestInputsKept = 8;

size_t bytes_of(const ir::Metadata& tensor) {
  return tensor.element_count() * c10::elementSize(tensor.dtype);
}

// A model may try a large tensor, and take another way if there is no memory for it.
bool may_not_fit(const ir::Metadata& result) {
  static const size_t host_memory = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  if (bytes_of(result) < kBytesAlwaysKept) return false;
  cuda::Driver* driver = cuda::driver_for(result.device);
  return bytes_of(result) >
         (driver != nullptr ? driver->memory_bytes(result.device) : host_memory) / 8;
}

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
  return ir::span_of(tensor).clone().as_strided(tensor.sizes(), tensor.strides());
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
  };

  std::span<const c10::IValue> arguments;
  ir::Node node;
  size_t first_new_value;
  c10::SmallVector<NewRead, 4> reads;
  bool is_plain = true;  // its arguments can be part of a program
  bool reads_stand_in = false;
  bool writes = false;
  bool writes_what_is_read = false;
  bool hands_back_argument = false;
};

Follower::Follower(trace::Host& host, trace::Recorder& recorder,
                   std::shared_ptr<const Precedents> precedents, Runner runner)
    : host_(host),
      recorder_(recorder),
      precedents_(std::move(precedents)),
      runner_([this, runner = std::move(runner)](const auto& program, const auto& inputs,
                                                 trace::Host* asked) {
        samples_.require_unchanged(inputs.tensors);
        return runner(program, inputs, asked);
      }),
      surroundings_{ir::Modes::current(), c10::impl::tls_local_dispatch_key_set(), host.detach()},
      segment_(std::make_shared<Segment>(surroundings_, &runner_)) {}

Follower::~Follower() {
  const auto lock = segment_->lock();
  segment_->runner = nullptr;
}

void Follower::on_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  if (bytes_kept_ > std::max(kBytesAlwaysKept, kLargestInputsKept * largest_kept_))
    segment_->run(&host_);
  auto segment = segment_;
  auto lock = segment->lock();
  if (segment->has_run()) {
    reads_.clear();
    memory_read_.clear();
    bytes_kept_ = largest_kept_ = 0;
    lock.unlock();
    segment = segment_ = std::make_shared<Segment>(surroundings_, &runner_);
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
  segment_->run(&host_);
  reads_.clear();
  samples_.look_again();
}

void Follower::perform(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  Step step{
      std::span(stack).last(op.schema().arguments().size()), {op}, segment_->program.values.size()};
  describe(step);
  // Ranks must round alike, whatever each has in its cache.
  if (recorder_.refusal() || step.node.is(ir::kCommunicates)) precedents_ = nullptr;
  if (step.is_plain && precedents_ && (take_view(step, stack) || try_to_put_off(step, stack)))
    return;
  roll_back(step);
  run_now(step, stack);
}

void Follower::run_now(const Step& step, torch::jit::Stack& stack) {
  const ir::Node& node = step.node;
  const bool may_do_anything = !step.is_plain || node.is(ir::kBarrier | ir::kCommunicates) ||
                               trace::announces_data_assignment(node.op);
  const bool computes = !step.hands_back_argument && !node.is(ir::kReadsMetadata | ir::kView);
  if ((may_do_anything || step.writes_what_is_read || (step.reads_stand_in && computes)) &&
      !segment_->program.nodes.empty()) {
    if (log::debugging()) log::debug("what was put off runs before " + ir::name_of(node.op));
    segment_->program.feeds_unknown_code = node.is(ir::kBarrier);
    segment_->run(&host_);
    reads_.clear();
  }
  if (may_do_anything) samples_.forget_all();
  for (size_t i = 0; step.writes && i < step.arguments.size(); ++i) {
    if (!ir::writes(node.op, step.arguments, i)) continue;
    for (const at::Tensor& tensor : ir::tensors_in(step.arguments[i])) samples_.forget(tensor);
  }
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
  const bool is_exposed = host_.is_exposed(tensor);
  const bool is_weight = looks_like_a_weight(tensor, formal);
  const bool is_copied = is_exposed || (host_.has_pointers() && tensor.is_cpu() &&
                                        tensor.nbytes() <= kLargestCopiedWeight);
  if (host_.has_pointers() && !is_copied) samples_.take(tensor);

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
  step.reads.push_back({id, input, tensor, is_copied});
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
  const auto costs_too_much = [&](const Step::NewRead& read) {
    return read.is_copied &&
           read.tensor.nbytes() >
               kMostCopiedForAResult * std::max(result_bytes, kLargestCopiedWeight);
  };
  if (std::ranges::any_of(prediction.results, may_not_fit) ||
      std::ranges::any_of(step.reads, costs_too_much))
    return false;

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
    if (read.is_copied || !host_.may_hold(read.tensor)) {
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
