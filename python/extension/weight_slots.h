// The tensors that a model keeps in its dicts, guarded by place and metadata alone. Each call finds
// them anew, so offloading may move or replace them, and no old state keeps one alive.
#pragma once

#include <c10/core/Storage.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <optional>
#include <span>
#include <vector>

#include "checks.h"

namespace polytrace::python {

class WeightSlots {
 public:
  using Memory = const c10::StorageImpl*;

  static bool can_hold(PyObject* name, PyObject* value);
  // The dict, the name and the tensor's class must be kept alive.
  void add(PyObject* dict, PyObject* name, PyObject* tensor, Label label, Checks& checks);
  // The model knows this object by another way too, so it must stay, though its memory may move.
  void tie(PyObject* tensor, Checks& checks);
  // The slot that has this memory, if any, must keep both it and its object.
  void pin(Memory memory, Checks& checks);

  // As of the latest `refresh`.
  bool has(PyObject* object) const { return by_object_.count(object) != 0; }
  bool has(Memory memory) const { return by_memory_.count(memory) != 0; }
  int32_t slot_of(const at::Tensor& tensor) const;
  std::vector<at::Tensor> tensors() const;
  // Rises whenever a slot is found with another tensor or other memory.
  uint64_t moves() const { return moves_; }
  const Label& latest_move() const { return latest_move_; }

  // Whether one has a tensor of another device or type now.
  bool have_left() const;
  // Takes in what the slots have now, unless one of them no longer fits.
  std::optional<Label> refresh(c10::function_ref<bool(Memory)> is_held_elsewhere);
  // Puts back those of `tensors` that a pass without data has replaced with its own.
  void restore(std::span<const at::Tensor> tensors) const;

 private:
  struct Place {
    PyObject* dict;
    PyObject* name;

    PyObject* now() const { return PyDict_GetItem(dict, name); }
  };
  // None of its pointers is followed, since they may be dead.
  struct Occupant {
    explicit Occupant(PyObject* tensor);
    bool is(PyObject* tensor) const;

    PyObject* object;
    const c10::TensorImpl* impl;
    c10::weak_intrusive_ptr<c10::StorageImpl> memory;
    int64_t offset;
  };
  struct Slot {
    c10::SmallVector<Place, 1> places;  // several for tied weights
    Occupant occupant;
    const PyTypeObject* type;
    ir::Metadata metadata;
    Label label;
    bool is_tied = false;
    bool is_pinned = false;

    bool fits(PyObject* tensor) const;
  };

  std::vector<Slot> slots_;
  ska::flat_hash_map<PyObject*, size_t> by_object_;
  ska::flat_hash_map<Memory, size_t> by_memory_;
  uint64_t moves_ = 0;
  Label latest_move_;
};

WeightSlots::Memory memory_of(const at::Tensor& tensor);

}  // namespace polytrace::python
