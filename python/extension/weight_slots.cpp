#include "weight_slots.h"

#include <algorithm>
#include <utility>

#include "torch_objects.h"
#include "trace/proxy.h"

namespace polytrace::python {

WeightSlots::Memory memory_of(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
}

WeightSlots::Occupant::Occupant(PyObject* tensor)
    : object(tensor),
      impl(tensor_in(tensor).unsafeGetTensorImpl()),
      memory(impl->unsafe_storage().getWeakStorageImpl()),
      offset(impl->storage_offset()) {}

bool WeightSlots::Occupant::is(PyObject* tensor) const {
  const at::Tensor& now = tensor_in(tensor);
  return tensor == object && now.unsafeGetTensorImpl() == impl &&
         memory_of(now) == memory._unsafe_get_target() && now.storage_offset() == offset;
}

bool WeightSlots::Slot::fits(PyObject* tensor) const {
  return tensor != nullptr && Py_TYPE(tensor) == type && memory_of(tensor_in(tensor)) != nullptr &&
         metadata.describes(tensor_in(tensor)) && (is_tied || !has_attributes(tensor)) &&
         std::ranges::all_of(std::span(places).subspan(1),
                             [&](const Place& place) { return place.now() == tensor; });
}

bool WeightSlots::can_hold(PyObject* name, PyObject* value) {
  if (!PyUnicode_CheckExact(name) || !is_tensor(value)) return false;
  const at::Tensor& tensor = tensor_in(value);
  return memory_of(tensor) != nullptr && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !tensor.key_set().has(c10::DispatchKey::Python);
}

void WeightSlots::add(PyObject* dict, PyObject* name, PyObject* tensor, Label label,
                      Checks& checks) {
  // An address may be that of a tensor which the running call has replaced.
  if (const auto known = by_object_.find(tensor);
      known != by_object_.end() && slots_[known->second].occupant.is(tensor)) {
    Slot& slot = slots_[known->second];
    slot.places.push_back({dict, name});
    if (slot.is_tied) checks.add_name(dict, name, label);
    return;
  }
  const Memory memory = memory_of(tensor_in(tensor));
  const bool is_shared = has(memory);
  pin(memory, checks);
  by_object_[tensor] = by_memory_[memory] = slots_.size();
  slots_.push_back({{{dict, name}},
                    Occupant(tensor),
                    Py_TYPE(tensor),
                    ir::Metadata::of(tensor_in(tensor)),
                    label});
  if (is_shared) pin(memory, checks);
}

void WeightSlots::tie(PyObject* tensor, Checks& checks) {
  Slot& slot = slots_[by_object_.at(tensor)];
  if (std::exchange(slot.is_tied, true)) return;
  for (const Place& place : slot.places) checks.add_name(place.dict, place.name, slot.label);
}

void WeightSlots::pin(Memory memory, Checks& checks) {
  const auto known = by_memory_.find(memory);
  if (known == by_memory_.end()) return;
  Slot& slot = slots_[known->second];
  PyObject* const tensor = slot.places[0].now();
  // A call that has replaced it is refused for that.
  if (tensor != slot.occupant.object || std::exchange(slot.is_pinned, true)) return;
  tie(tensor, checks);
  checks.add_tensor(checks.keep(borrow(tensor)), slot.label);
}

int32_t WeightSlots::slot_of(const at::Tensor& tensor) const {
  const auto known = by_memory_.find(memory_of(tensor));
  const bool is_it = known != by_memory_.end() &&
                     slots_[known->second].occupant.impl == tensor.unsafeGetTensorImpl();
  return is_it ? static_cast<int32_t>(known->second) : ir::kNoSlot;
}

std::vector<at::Tensor> WeightSlots::tensors() const {
  std::vector<at::Tensor> all;
  all.reserve(slots_.size());
  for (const Slot& slot : slots_) {
    PyObject* const tensor = slot.places[0].now();
    all.push_back(tensor != nullptr && is_tensor(tensor) ? tensor_in(tensor) : at::Tensor());
  }
  return all;
}

bool WeightSlots::have_left() const {
  return std::ranges::any_of(slots_, [](const Slot& slot) {
    PyObject* const now = slot.places[0].now();
    return now != nullptr && is_tensor(now) &&
           (tensor_in(now).device() != slot.metadata.device ||
            tensor_in(now).scalar_type() != slot.metadata.dtype);
  });
}

std::optional<Label> WeightSlots::refresh(c10::function_ref<bool(Memory)> is_held_elsewhere) {
  std::vector<std::pair<size_t, PyObject*>> moved;
  for (size_t index = 0; index < slots_.size(); ++index) {
    const Slot& slot = slots_[index];
    PyObject* const tensor = slot.places[0].now();
    if (!slot.fits(tensor)) return slot.label;
    if (!slot.occupant.is(tensor)) moved.emplace_back(index, tensor);
  }
  if (moved.empty()) return std::nullopt;

  // Both the model's `is` and the rewrites rely on tensors that were apart staying so.
  auto by_memory = by_memory_;
  for (const auto& [index, tensor] : moved)
    by_memory.erase(slots_[index].occupant.memory._unsafe_get_target());
  for (const auto& [index, tensor] : moved) {
    const Memory memory = memory_of(tensor_in(tensor));
    if (slots_[index].is_pinned || is_held_elsewhere(memory) ||
        !by_memory.emplace(memory, index).second)
      return slots_[index].label;
  }
  by_memory_ = std::move(by_memory);
  for (const auto& [index, tensor] : moved) by_object_.erase(slots_[index].occupant.object);
  for (const auto& [index, tensor] : moved) {
    slots_[index].occupant = Occupant(tensor);
    by_object_[tensor] = index;
  }
  ++moves_;
  latest_move_ = slots_[moved[0].first].label;
  return std::nullopt;
}

void WeightSlots::restore(std::span<const at::Tensor> tensors) const {
  for (size_t index = 0; index < tensors.size(); ++index) {
    for (const Place& place : decltype(Slot::places)(slots_[index].places)) {
      PyObject* const now = place.now();
      if (now != nullptr && is_tensor(now) && trace::Proxy::of(tensor_in(now)) == nullptr) continue;
      checked(PyDict_SetItem(place.dict, place.name, to_python(tensors[index]).ptr()));
    }
  }
}

}  // namespace polytrace::python
