// The half of a snapshot that walks objects.
#include <algorithm>
#include <atomic>

#include "interrupts.h"
#include "snapshot.h"
#include "torch_objects.h"
#include "trace/interception.h"

namespace polytrace::python {
namespace {

using policy::Holder;

constexpr size_t kMostObjects = 2'000'000;
constexpr size_t kMostRoots = 512;
constexpr size_t kMostConstants = 4096;
constexpr Py_ssize_t kMostArrayBytes = Py_ssize_t{64} << 20;

std::atomic<runtime::StateId> last_id = runtime::kUnknownState;

bool is_atom(PyObject* object) {
  return object == Py_None || PyBool_Check(object) || PyUnicode_CheckExact(object) ||
         PyLong_CheckExact(object) || PyFloat_CheckExact(object) || PyBytes_CheckExact(object);
}

bool is_special_name(PyObject* name) { return text_of(name).starts_with("__"); }

bool is_code_of_a_class(PyObject* value) {
  const PyTypeObject* type = Py_TYPE(value);
  return (type->tp_call != nullptr || type->tp_descr_get != nullptr) && !PyType_Check(value);
}

bool is_firm(const Snapshot::Anchor& anchor) {
  return Py_REFCNT(anchor.object) == anchor.references;
}

py::object read_order(PyObject* dict) { return py::tuple(checked(PyODict_Type.tp_iter(dict))); }
py::object read_members(PyObject* set) { return py::tuple(checked(PySet_Type.tp_iter(set))); }
py::object read_target(PyObject* weak) {
  return checked(_PyWeakref_RefType.tp_call(weak, py::tuple().ptr(), nullptr));
}
py::object read_thread_dict(PyObject* local) { return py::handle(local).attr("__dict__"); }

py::object read_context(PyObject* variable) {
  PyObject* value = nullptr;
  checked(PyContextVar_Get(variable, nullptr, &value));
  return py::reinterpret_steal<py::object>(value);
}

py::object read_bytes(PyObject* array) {
  const py::memoryview view(borrow(array));
  const auto format = view.attr("format").cast<std::string>();
  if (format.find_first_of("O&PXz") != std::string::npos || format.ends_with('Z')) {
    PyErr_SetString(PyExc_TypeError, "an array of objects or pointers");
    throw py::error_already_set();
  }
  return py::make_tuple(format, view.attr("shape"), view.attr("strides"), view.attr("readonly"),
                        view.attr("tobytes")());
}

// For a question that may fail for the model too, as one about CUDA does without a driver.
template <Checks::Reader Read>
py::object answer_or_failure(PyObject* object) {
  try {
    return Read(object);
  } catch (const py::error_already_set& error) {
    if (is_interrupt(error)) throw;
    return error.type();
  }
}

// A memoized function's keys and results, alternating. An unbounded one has them in a dict; a
// bounded one shows the collector each key and result, followed by the class of their link.
py::object read_memo(PyObject* memo) {
  py::list held;
  const py::object own = instance_dict(memo);
  const auto parts = py::tuple(referents_of(memo));
  const bool bounded = !py::handle(memo).attr("cache_info")().attr("maxsize").is_none();
  for (size_t i = 0; i < parts.size(); ++i) {
    PyObject* part = parts[i].ptr();
    if (bounded && i >= 2 && PyType_Check(part) &&
        std::string_view(reinterpret_cast<PyTypeObject*>(part)->tp_name)
            .ends_with("_lru_list_elem")) {
      held.append(parts[i - 2]);
      held.append(parts[i - 1]);
    } else if (!bounded && PyDict_CheckExact(part) && part != own.ptr()) {
      for (const py::object& item : contents_of(part).items) held.append(item);
    }
  }
  return py::tuple(held);
}

}  // namespace

Snapshot::Snapshot(PyObject* model, PyObject* region) : id(++last_id), region(region) {
  add_root(model);
  // `Module.__getattr__` reads these unseen.
  for (const char* table : {"_parameters", "_buffers", "_modules"})
    add_attribute(py::str(table).ptr());
}

std::optional<Label> Snapshot::first_change() {
  if (const auto label = checks.first_change()) return label;
  return slots.refresh(
      [&](WeightSlots::Memory memory) { return storages_and_generators_.count(memory) != 0; });
}

void Snapshot::add_attribute(PyObject* name) {
  if (!deferred_) return;
  PyObject* const dict = deferred_.ptr();
  if (name == nullptr) {
    deferred_ = {};
    visit_dict(dict, {Py_TYPE(region), nullptr}, Py_TYPE(region));
    return drain();
  }
  const py::object key = interned(name);
  if (!attributes_read_.insert(key.ptr()).second) return;
  const Label label{Py_TYPE(region), checks.keep(key)};
  if (PyObject* value = PyDict_GetItem(dict, key.ptr());
      value != nullptr && WeightSlots::can_hold(key.ptr(), value)) {
    visit_slot(dict, key.ptr(), value, label);
  } else {
    reach(checks.add_name(dict, key.ptr(), label), label);
  }
  drain();
}

void Snapshot::add_root(PyObject* object) {
  if (contains(object)) return;
  ++roots_;
  reach(object, {Py_TYPE(object), nullptr});
  drain();
}

void Snapshot::add_setting(PyObject* getter) {
  if (!held_.insert(getter).second) return;
  checks.add_reading(checks.keep(borrow(getter)), answer_or_failure<policy::setting_behind>,
                     {nullptr, checks.keep(py::handle(getter).attr("__name__"))});
}

void Snapshot::add_subclass_test(PyObject* abstract, PyObject* type) {
  if (!PyType_Check(abstract) || !subclass_tests_.emplace(abstract, type).second) return;
  PyObject* const pair = checks.keep(py::make_tuple(py::handle(abstract), py::handle(type)));
  held_.insert(pair);
  checks.add_reading(pair, answer_or_failure<policy::test_subclass>,
                     {reinterpret_cast<PyTypeObject*>(abstract), checks.keep(py::str("register"))});
}

void Snapshot::hold(PyObject* constant) {
  if (slots.has(constant)) add_root(constant);
  if (held_.insert(constant).second) checks.keep(borrow(constant));
}

bool Snapshot::holds_memory_of(const at::Tensor& tensor) const {
  return storages_and_generators_.count(memory_of(tensor)) != 0 || slots.has(memory_of(tensor));
}

bool Snapshot::has_array_over(const at::Tensor& tensor) const {
  const char* const first = static_cast<const char*>(tensor.storage().data());
  return std::ranges::any_of(arrays_, [&](std::span<const char> array) {
    return std::less()(first, array.data() + array.size()) &&
           std::less()(array.data(), first + tensor.storage().nbytes());
  });
}

bool Snapshot::holds(const at::Generator& generator) const {
  return storages_and_generators_.count(generator.unsafeGetGeneratorImpl()) != 0;
}

void Snapshot::abandon() {
  refuse("the search was interrupted");
  abandoned_ = true;
}

bool Snapshot::is_spent() const {
  return abandoned_ || roots_ > kMostRoots || held_.size() > kMostConstants;
}

void Snapshot::anchor_beside(const Snapshot* current, std::vector<Anchor> anchors) {
  anchored_beside_ = current == nullptr ? runtime::kUnknownState : current->id;
  anchors_ = std::move(anchors);
}

bool Snapshot::is_anchored_beside(const Snapshot* current) const {
  return current != nullptr && current->id == anchored_beside_ &&
         std::ranges::all_of(anchors_, is_firm);
}

void Snapshot::anchor_weak_targets(std::vector<Anchor> anchors) {
  for (PyObject* target : weak_targets_) anchors.push_back({target, Py_REFCNT(target)});
  weak_anchors_ = std::move(anchors);
}

bool Snapshot::are_weak_targets_anchored() const {
  return weak_anchors_.size() >= weak_targets_.size() &&
         std::ranges::all_of(weak_anchors_, is_firm);
}

void Snapshot::refuse(std::string detail, trace::Reason reason) {
  if (!refusal_) refusal_ = {reason, std::move(detail), {}};
}

void Snapshot::reach(PyObject* object, Label label) {
  if (object == nullptr || is_atom(object) || !seen_.insert(object).second) return;
  pending_.push_back({checks.keep(borrow(object)), label});
}

void Snapshot::reach_items(PyObject* tuple, Label label) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); ++i) reach(PyTuple_GET_ITEM(tuple, i), label);
}

void Snapshot::drain() {
  while (!pending_.empty() || !weakly_reached_.empty()) {
    if (pending_.empty()) {
      for (const auto& [target, label] : weakly_reached_) {
        if (contains(target) || is_atom(target)) continue;
        weak_targets_.push_back(target);
        weak_anchors_.clear();
        reach(target, label);
      }
      weakly_reached_.clear();
      continue;
    }
    const Pending next = pending_.front();
    pending_.pop_front();
    if (seen_.size() > kMostObjects) {
      refuse(c10::str("more than ", kMostObjects, " objects"));
      continue;
    }
    try {
      visit(next.object, next.label);
    } catch (const py::error_already_set& error) {
      if (is_interrupt(error)) throw;
      refuse(next.label.text() + ", a " + class_name(next.object) + " that cannot be read");
    }
  }
}

void Snapshot::visit(PyObject* object, Label label) {
  PyTypeObject* const type = Py_TYPE(object);
  // Nearly all of a model's objects are these.
  if (type == &PyDict_Type || type == &PyODict_Type) return visit_dict(object, label, nullptr);
  if (type == &PyFunction_Type) return visit_function(object, label);
  if (PyType_Check(object)) return visit_class(reinterpret_cast<PyTypeObject*>(object));
  if (policy::is_opaque(object)) return;
  if (policy::is_logger(object)) return visit_logger(object);
  if (PyModule_Check(object)) return follow_module_everywhere(object);

  if (PyDict_Check(object)) {
    visit_dict(object, label, nullptr);
    const PyTypeObject* native = native_base(type);
    if (native != &PyDict_Type && native != &PyODict_Type) visit_native(object, label);
  } else if (PyList_Check(object)) {
    checks.add_list(object, label);
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(object); ++i)
      reach(PyList_GET_ITEM(object, i), label);
    if (native_base(type) != &PyList_Type) visit_native(object, label);
  } else if (PyTuple_Check(object)) {
    reach_items(object, label);
  } else if (PyFrozenSet_Check(object)) {
    reach_items(read_members(object).ptr(), label);
  } else if (PySet_Check(object)) {
    if (PySet_GET_SIZE(object) == 0) {
      checks.add_empty_set(object, label);
    } else {
      reach_items(checks.add_reading(object, read_members, label), label);
    }
  } else if (PyCell_Check(object)) {
    checks.add_field(&reinterpret_cast<PyCellObject*>(object)->ob_ref, label);
    reach(PyCell_GET(object), label);
  } else if (is_tensor(object)) {
    visit_tensor(object, label);
  } else if (!policy::is_plain_base(native_base(type))) {
    visit_native(object, label);
  }
  visit_attributes(object, label);
}

void Snapshot::visit_attributes(PyObject* object, Label label) {
  PyTypeObject* const type = Py_TYPE(object);
  if ((type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE) == 0) {
    checks.add_field(reinterpret_cast<PyObject**>(&object->ob_type), label);
    reach(as_object(type), label);
  }
  if (const py::object dict = instance_dict(object)) {
    checks.add_field(_PyObject_GetDictPtr(object), label);
    if (object == region) {
      deferred_ = dict;
    } else if (seen_.insert(dict.ptr()).second) {
      visit_dict(dict.ptr(), label, type);
    }
  }
  for (const auto& [name, slot] : slots_of(object)) {
    const Label inner{type, checks.keep(py::str(name))};
    checks.add_field(slot, inner);
    reach(*slot, inner);
  }
}

void Snapshot::visit_dict(PyObject* dict, Label label, PyTypeObject* owner) {
  const bool is_followed = dict != PyImport_GetModuleDict();
  checks.add_dict(dict, label, owner, is_followed ? WeightSlots::can_hold : nullptr);
  if (PyDict_GET_SIZE(dict) == 0) return;
  // `move_to_end` reorders an OrderedDict, and so hooks, without touching the dict underneath.
  if (PyODict_Check(dict) && PyDict_GET_SIZE(dict) > 1) checks.add_reading(dict, read_order, label);
  if (!is_followed) return;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value) != 0;) {
    reach(key, label);
    // A module keeps its tensors and children in tables, under their attribute names.
    const bool is_table =
        owner == nullptr && PyUnicode_Check(key) && text_of(label.name).starts_with('_');
    const Label inner =
        owner != nullptr || is_table ? Label{is_table ? label.owner : owner, key} : label;
    if (WeightSlots::can_hold(key, value)) {
      visit_slot(dict, key, value, inner);
    } else {
      reach(value, inner);
    }
  }
}

void Snapshot::visit_slot(PyObject* dict, PyObject* name, PyObject* tensor, Label label) {
  slots.add(dict, name, tensor, label, checks);
  reach(as_object(Py_TYPE(tensor)), label);
  if (!is_bare_tensor(tensor)) reach(tensor, label);
  if (contains(tensor)) slots.tie(tensor, checks);
  const WeightSlots::Memory memory = memory_of(tensor_in(tensor));
  if (storages_and_generators_.count(memory) != 0) slots.pin(memory, checks);
}

void Snapshot::visit_class(PyTypeObject* type) {
  if (native_base(type) == type) {
    const policy::Purity purity = policy::purity_of_class(type);
    if (purity == policy::Purity::Setting) add_setting(as_object(type));
    if (purity == policy::Purity::Impure)
      refuse(c10::str("the class ", type->tp_name, ", which is written in C"));
  }
  if ((type->tp_flags & Py_TPFLAGS_IMMUTABLETYPE) != 0) return;
  checks.add_dict(checks.keep(borrow(type->tp_dict)), {type, nullptr}, type);
  checks.add_field(&type->tp_mro, {type, nullptr});
  if ((type->tp_flags & Py_TPFLAGS_HEAPTYPE) != 0) {
    auto* const heap_type = reinterpret_cast<PyHeapTypeObject*>(type);
    for (PyObject** name : {&heap_type->ht_name, &heap_type->ht_qualname})
      checks.add_field(name, {type, nullptr});
  }
  reach_items(type->tp_mro, {});
  reach(as_object(Py_TYPE(type)), {});
  if (policy::is_library_class(type)) return visit_library_class(type);
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(type->tp_dict, &position, &name, &value) != 0;) {
    // Annotations and the like lead to much and affect nothing.
    if (!is_special_name(name) || is_code_of_a_class(value)) reach(value, {type, name});
  }
}

// Its data are the library's caches and registries. Its methods may be the user's patches.
void Snapshot::visit_library_class(PyTypeObject* type) {
  PyObject* name = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(type->tp_dict, &position, &name, &value) != 0;) {
    const PyTypeObject* kind = Py_TYPE(value);
    if (kind == &PyFunction_Type || kind == &PyProperty_Type || kind == &PyStaticMethod_Type ||
        kind == &PyClassMethod_Type) {
      reach(value, {type, name});
    }
  }
}

void Snapshot::visit_tensor(PyObject* object, Label label) {
  if (slots.has(object)) slots.tie(object, checks);
  const at::Tensor& tensor = tensor_in(object);
  if (slots.slot_of(tensor) != ir::kNoSlot) return;
  // Such a tensor is refused if the model uses it.
  if (!tensor.has_storage() || tensor.layout() != at::kStrided || tensor.is_nested()) return;
  checks.add_tensor(object, label);
  storages_and_generators_.insert(memory_of(tensor));
  slots.pin(memory_of(tensor), checks);
}

// What a logger prints is a side effect, so whether it prints is state.
void Snapshot::visit_logger(PyObject* logger) {
  const Label label{Py_TYPE(logger), nullptr};
  PyObject* const attributes = checks.keep(instance_dict(logger));
  checks.add_dict(attributes, label, Py_TYPE(logger));
  for (const py::object& value : contents_of(logger).attributes) {
    if (PyList_CheckExact(value.ptr())) checks.add_list(value.ptr(), label);
  }
  guard_name(instance_dict(py::handle(logger).attr("manager").ptr()).ptr(),
             checked(PyUnicode_InternFromString("_disable")).ptr());
  for (py::object at = borrow(logger); !at.is_none(); at = at.attr("parent")) {
    const py::object dict = instance_dict(at.ptr());
    for (const char* name : {"level", "disabled"}) {
      guard_name(dict.ptr(), checked(PyUnicode_InternFromString(name)).ptr());
    }
  }
}

void Snapshot::visit_native(PyObject* object, Label label) {
  if (is_generator(object)) {
    storages_and_generators_.insert(generator_in(object).unsafeGetGeneratorImpl());
    return;
  }
  if (PyContextVar_CheckExact(object))
    return reach(checks.add_reading(object, read_context, label), label);
  if (PyWeakref_CheckRef(object))
    return weakly_reached_.push_back({checks.add_reading(object, read_target, label), label});
  if (PyCFunction_Check(object)) {
    PyObject* self = PyCFunction_GET_SELF(object);
    if (self != nullptr && !PyModule_Check(self)) reach(self, label);
    return;
  }
  switch (policy::holder_of(native_base(Py_TYPE(object)))) {
    case Holder::Leaf:
    case Holder::Value:
    case Holder::Scalar:
      return;
    case Holder::Described:
      checks.add_reading(object, policy::describe, label);
      return;
    case Holder::Frozen:
      return reach_items(referents_of(object).ptr(), label);
    case Holder::Referents:
      instance_dict(object);  // made now, or it would look like a change later
      return reach_items(checks.add_reading(object, referents_of, label), label);
    case Holder::ThreadLocal:
      return reach(checks.add_reading(object, read_thread_dict, label), label);
    case Holder::Memo:
      memos_.push_back({object, label});
      return visit_memo(memos_.size() - 1);
    case Holder::Bytes:
      if (py::memoryview(borrow(object)).attr("nbytes").cast<Py_ssize_t>() <= kMostArrayBytes) {
        checks.add_reading(object, read_bytes, label);
        return note_array(object);
      }
      return refuse(c10::str(label.text(), ", an array of over ", kMostArrayBytes >> 20, " MiB"));
    case Holder::Script:
      if (policy::is_pure_script(object)) return;
      [[fallthrough]];
    case Holder::Unguardable:
      return refuse(label.text() + ", a " + class_name(object));
  }
}

void Snapshot::note_array(PyObject* array) {
  const py::buffer_info buffer = py::reinterpret_borrow<py::buffer>(array).request();
  const char* first = static_cast<const char*>(buffer.ptr);
  const char* end = first + buffer.itemsize;
  for (Py_ssize_t dim = 0; dim < buffer.ndim; ++dim)
    (buffer.strides[dim] < 0 ? first : end) +=
        std::max<Py_ssize_t>(buffer.shape[dim] - 1, 0) * buffer.strides[dim];
  arrays_.emplace_back(first, end);
  trace::Interception::expect_unseen_write();
}

// Filling a memo is no side effect. What it hands out is state like any other, for as long as it
// is still there.
void Snapshot::visit_memo(size_t index) {
  PyObject* const function = memos_[index].function;
  const Label label = memos_[index].label;
  py::list fresh;
  const auto held = py::tuple(read_memo(function));
  for (size_t i = 0; i < held.size(); i += 2) {
    if (!memos_[index].known.emplace(held[i].ptr(), held[i + 1].ptr()).second) continue;
    reach_tensors_in(held[i].ptr(), label);
    reach(held[i + 1].ptr(), label);
    fresh.append(held[i]);
    fresh.append(held[i + 1]);
  }
  if (!fresh.empty()) checks.add_membership(function, read_memo, py::tuple(fresh), label);
}

// A memo knows a weight by its identity.
void Snapshot::reach_tensors_in(PyObject* key, Label label) {
  if (is_tensor(key) && slots.has(key)) reach(key, label);
  for (Py_ssize_t i = 0; PyTuple_Check(key) && i < PyTuple_GET_SIZE(key); ++i)
    reach_tensors_in(PyTuple_GET_ITEM(key, i), label);
}

void Snapshot::catch_up_with_memos() {
  for (size_t index = 0; index < memos_.size(); ++index) visit_memo(index);
  drain();
}

}  // namespace polytrace::python
