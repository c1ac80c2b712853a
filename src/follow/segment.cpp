#include "follow/segment.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/variable.h>

#include <typeinfo>
#include <utility>

#include "replay/plan.h"
#include "trace/autocast_cache.h"

namespace polytrace::follow {
namespace {

thread_local const Segment* inspected = nullptr;

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// Takes the result's memory, or a copy of it if that is shared or laid out in another way.
void fill(c10::StorageImpl& memory, const ir::Value& value, at::Tensor result) {
  if (result.scalar_type() != value.dtype || result.device() != value.device)
    throw replay::Diverged(
        c10::str("a result is a ", result.toString(), ", which was not foreseen"));
  if (!result.strides().equals(value.strides) || result.storage_offset() != 0 ||
      result.use_count() > 1 || result.storage().use_count() > 1) {
    result = at::empty_strided(value.sizes, value.strides, result.options()).copy_(result);
  }
  memory.set_data_ptr_noswap(std::move(result.storage().mutable_data_ptr()));
}

}  // namespace

size_t bytes_of(const ir::Metadata& tensor) {
  return tensor.element_count() * c10::elementSize(tensor.dtype);
}

void copy_view_relation(const at::Tensor& view, const at::Tensor& base, const at::Tensor& copy) {
  namespace autograd = torch::autograd;
  const autograd::DifferentiableViewMeta& meta = *autograd::impl::get_view_autograd_meta(view);
  const autograd::ViewInfo& info = meta.get_backward_view();
  autograd::ViewInfo same(base, info.has_view_fn() ? info.view_fn().clone_and_set() : nullptr,
                          info.has_view_fn() ? info.rev_view_fn() : nullptr);
  const bool is_marked = copy.requires_grad();
  copy.unsafeGetTensorImpl()->set_autograd_meta(std::make_unique<autograd::DifferentiableViewMeta>(
      copy.unsafeGetTensorImpl(), std::move(same), std::nullopt, meta.shared_view_info(),
      meta.get_creation_meta()));
  if (is_marked) copy.set_requires_grad(true);
}

Segment::Segment(const Surroundings& surroundings, const Runner* runner)
    : runner(runner), surroundings_(surroundings) {
  program.modes.push_back(surroundings.modes);
}

// Whoever has the lock may need the language's own to free a tensor.
std::unique_lock<std::recursive_mutex> Segment::lock() {
  std::unique_lock held(mutex_, std::try_to_lock);
  if (!held) surroundings_.detach([&] { held.lock(); });
  return held;
}

void Segment::add_input(at::Tensor tensor) {
  if (!tensor.is_cpu() && !stream_) stream_ = current_stream(tensor.device());
  inputs_.tensors.push_back(std::move(tensor));
}

bool Segment::is_on_its_stream() const {
  return !stream_ || current_stream(stream_->device()) == *stream_;
}

size_t Segment::live_bytes() {
  std::erase_if(memories, [](const auto& memory) { return memory.second.expired(); });
  size_t bytes = 0;
  for (const auto& [id, memory] : memories) bytes += bytes_of(program.values[id]);
  return bytes;
}

void Segment::run(trace::Host* host) {
  if (has_run_) return;
  surroundings_.detach([&] {
    const std::scoped_lock held(mutex_);
    if (has_run_ || std::exchange(is_running_, true)) return;
    const auto done = c10::make_scope_exit([&] { is_running_ = false; });
    const bool has_moved_on = !is_on_its_stream();
    const c10::OptionalStreamGuard stream(stream_);
    run_locked(host);
    // The other stream has waited only for what had been launched by then.
    if (has_moved_on) stream_->synchronize();
  });
}

void Segment::run_locked(trace::Host* host) {
  std::vector<c10::intrusive_ptr<c10::StorageImpl>> alive;
  program.outputs.clear();
  for (const auto& [id, memory] : memories) {
    auto held = memory.lock();
    if (!held) continue;
    alive.push_back(std::move(held));
    program.outputs.push_back(ir::Argument::of_value(id));
  }
  if (!alive.empty()) {
    const c10::impl::ForceDispatchKeyGuard keys(surroundings_.keys);
    const ir::ModeScope modes(surroundings_.modes);
    const Inspection none(nullptr);
    const trace::Interception::Pause pause;
    const trace::WithoutAutocastCache casts_are_among_the_inputs;
    replay::Journal unused;
    std::vector<c10::IValue> outputs = runner != nullptr
                                           ? (*runner)(program, inputs_, host)
                                           : replay::Plan(program).run({inputs_, unused, host});
    for (size_t i = 0; i < alive.size(); ++i)
      fill(*alive[i], program[program.outputs[i]], std::move(outputs[i]).toTensor());
  }
  has_run_ = true;
  program = {};
  inputs_ = {};
  memories = {};
}

StandIn::StandIn(c10::Storage storage, c10::DispatchKeySet keys, c10::ScalarType dtype,
                 std::shared_ptr<Segment> segment, ir::ValueId id)
    : TensorImpl(std::move(storage), keys, c10::scalarTypeToTypeMeta(dtype)),
      segment(std::move(segment)),
      id(id) {}

at::Tensor StandIn::make(const std::shared_ptr<Segment>& segment, ir::ValueId id) {
  ir::Value& value = segment->program.values[id];
  c10::Storage storage(
      c10::Storage::use_byte_size_t(),
      at::detail::computeStorageNbytes(value.sizes, value.strides, c10::elementSize(value.dtype)),
      c10::DataPtr(nullptr, value.device), c10::GetAllocator(value.device.type()),
      /*resizable=*/true);
  segment->memories.emplace_back(id, storage.getWeakStorageImpl());
  const c10::DispatchKeySet keys(c10::computeDispatchKey(value.dtype, at::kStrided, value.device));
  at::Tensor tensor =
      at::detail::make_tensor<StandIn>(std::move(storage), keys, value.dtype, segment, id);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(c10::IntArrayRef(value.sizes), value.strides);
  value.keys = tensor.key_set();
  return tensor;
}

at::Tensor StandIn::like(const at::Tensor& view, const StandIn& base, ir::ValueId id) {
  auto copy = c10::make_intrusive<StandIn>(base.storage_, view.key_set(), view.scalar_type(),
                                           base.segment, id);
  copy_tensor_metadata(view.unsafeGetTensorImpl(), copy.get(), base.version_counter(),
                       /*allow_tensor_metadata_change=*/true);
  at::Tensor made(std::move(copy));
  if (view.is_view()) copy_view_relation(view, at::Tensor(view._base()), made);
  return made;
}

StandIn* StandIn::of(const at::Tensor& tensor) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (typeid(impl) != typeid(StandIn)) return nullptr;
  auto& stand_in = static_cast<StandIn&>(impl);
  return stand_in.segment->has_run() ? nullptr : &stand_in;
}

void StandIn::fetch_data() const {
  if (segment.get() != inspected) segment->run();
}

bool StandIn::has_storage() const {
  fetch_data();
  return TensorImpl::has_storage();
}

const c10::Storage& StandIn::storage() const {
  fetch_data();
  return TensorImpl::storage();
}

c10::intrusive_ptr<c10::TensorImpl> StandIn::shallow_copy_and_detach(
    const c10::VariableVersion& version, bool allow_change) const {
  if (segment->has_run()) return TensorImpl::shallow_copy_and_detach(version, allow_change);
  auto copy =
      c10::make_intrusive<StandIn>(storage_, key_set_, data_type_.toScalarType(), segment, id);
  copy_tensor_metadata(this, copy.get(), version, allow_change);
  return copy;
}

c10::intrusive_ptr<c10::TensorImpl> StandIn::shallow_copy_and_detach(c10::VariableVersion&& version,
                                                                     bool allow_change) const {
  return shallow_copy_and_detach(std::as_const(version), allow_change);
}

Inspection::Inspection(const Segment* segment) : outer_(std::exchange(inspected, segment)) {}
Inspection::~Inspection() { inspected = outer_; }

}  // namespace polytrace::follow
