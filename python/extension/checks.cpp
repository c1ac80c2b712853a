#include "checks.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <set>
#include <span>

#include "torch_objects.h"
#include "trace/proxy.h"

namespace polytrace::python {
namespace {

// Until Python 3.12 a dict counts its changes, which spares comparing its contents. Later versions
// write attributes without counting, so there the version is always 0, which means unknown.
uint64_t version_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030D0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#pragma GCC diagnostic pop
#else
  return 0;
#endif
}

bool is_untouched(PyObject* dict, uint64_t version) {
  return version != 0 && version_of(dict) == version;
}

inline bool is_same(PyObject* a, PyObject* b) { return a == b || same_value(a, b); }

bool is_blank(PyObject* value) { return value == nullptr || value == Py_None || value == Py_False; }

// `self.cache = [None] * n` on each call: a new list or empty dict that equals the one it replaced,
// and that nothing else refers to.
bool is_private_twin(PyObject* fresh, PyObject* known) {
  if (Py_REFCNT(fresh) != 1 || Py_TYPE(fresh) != Py_TYPE(known)) return false;
  if (PyDict_CheckExact(fresh)) return PyDict_GET_SIZE(fresh) == 0 && PyDict_GET_SIZE(known) == 0;
  return PyList_CheckExact(fresh) && contents_of(fresh).same_as(contents_of(known));
}

// Whether a symbolic number or a tensor without data is among its items, `depth` levels down.
bool holds_stand_in(PyObject* object, int depth) {
  if (object == nullptr) return false;
  if (is_tensor(object)) return trace::Proxy::of(tensor_in(object)) != nullptr;
  if (const auto number = number_in(object)) return !ir::number_in(*number);
  // Looking into a function would give it a dict, which is a change.
  if (depth == 0 || PyType_Check(object) || PyModule_Check(object) || PyFunction_Check(object))
    return false;
  const Contents contents = contents_of(object);
  const auto inner = [&](const py::object& item) { return holds_stand_in(item.ptr(), depth - 1); };
  return std::ranges::any_of(contents.items, inner) ||
         std::ranges::any_of(contents.attributes, inner);
}

}  // namespace

bool is_replaceable(PyObject* object) {
  return PyTuple_Check(object) || PyMethod_Check(object) || PyList_CheckExact(object) ||
         PyDict_CheckExact(object) || device_in(object);
}

std::string Label::text() const {
  const std::string_view attribute = text_of(name);
  std::string_view type = owner == nullptr ? "" : owner->tp_name;
  type = type.substr(type.rfind('.') + 1);
  if (attribute.empty()) return type.empty() ? "an object" : "a `" + std::string(type) + "`";
  return "`" + std::string(type) + (type.empty() ? "" : ".") + std::string(attribute) + "`";
}

PyObject* Checks::keep(py::object object) {
  if (!object) return nullptr;
  return kept_.emplace_back(std::move(object)).ptr();
}

PyObject* Checks::keep_once(py::object object) {
  const auto known =
      std::ranges::find_if(kept_once_, [&](PyObject* one) { return is_same(one, object.ptr()); });
  return known != kept_once_.end() ? *known : kept_once_.emplace_back(keep(std::move(object)));
}

int Checks::traverse(visitproc visit, void* arg) const {
  for (const py::object& object : kept_) Py_VISIT(object.ptr());
  return 0;
}

void Checks::add_field(PyObject** address, Label label) {
  fields_.push_back({address, keep(borrow(*address)), label});
}

PyObject* Checks::add_name(PyObject* dict, PyObject* name, Label label) {
  PyObject* value = keep(borrow(PyDict_GetItem(dict, name)));
  names_.push_back({keep(borrow(dict)), keep(borrow(name)), value, version_of(dict), label.owner});
  return value;
}

void Checks::add_empty(PyObject* container, const Py_ssize_t& size, Label label) {
  empties_.push_back({&size, empty_containers_.size()});
  empty_containers_.emplace_back(container, label);
}

void Checks::add_empty_set(PyObject* set, Label label) {
  add_empty(set, reinterpret_cast<PySetObject*>(set)->used, label);
}

void Checks::add_dict(PyObject* dict, Label label, PyTypeObject* owner,
                      bool (*is_left_out)(PyObject*, PyObject*)) {
  if (PyDict_GET_SIZE(dict) == 0) {
    return add_empty(dict, reinterpret_cast<PyDictObject*>(dict)->ma_used,
                     owner == nullptr ? label : Label{owner, nullptr});
  }
  const Span span{static_cast<uint32_t>(items_.size()),
                  static_cast<uint32_t>(2 * PyDict_GET_SIZE(dict))};
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &value) != 0;) {
    items_.push_back(keep(borrow(key)));
    items_.push_back(is_left_out != nullptr && is_left_out(key, value) ? nullptr
                                                                       : keep(borrow(value)));
  }
  dicts_.push_back({dict, version_of(dict), span, label, owner});
}

void Checks::add_list(PyObject* list, Label label) {
  const Span span{static_cast<uint32_t>(items_.size()),
                  static_cast<uint32_t>(PyList_GET_SIZE(list))};
  for (uint32_t i = 0; i < span.size; ++i) items_.push_back(keep(borrow(PyList_GET_ITEM(list, i))));
  lists_.push_back({list, span, label});
}

void Checks::add_tensor(PyObject* object, Label label) {
  const at::Tensor& tensor = tensor_in(object);
  tensors_.push_back({object, tensor.unsafeGetTensorImpl(), tensor.storage().getWeakStorageImpl(),
                      tensor.storage_offset(), ir::Metadata::of(tensor), label});
}

PyObject* Checks::add_reading(PyObject* object, Reader read, Label label) {
  PyObject* value = keep(read(object));
  readings_.push_back({object, read, value, false, label});
  return value;
}

void Checks::add_membership(PyObject* object, Reader read, py::object members, Label label) {
  for (Reading& known : readings_) {
    if (!known.as_members || known.object != object) continue;
    const py::object earlier = borrow(known.value);
    py::object all = checked(PySequence_Concat(earlier.ptr(), members.ptr()));
    known.value = all.ptr();
    *std::ranges::find(kept_, earlier.ptr(), [](const py::object& one) { return one.ptr(); }) =
        std::move(all);
    return;
  }
  readings_.push_back({object, read, keep(std::move(members)), true, label});
}

inline std::optional<Label> Checks::change_in(const Field& field) const {
  if (is_same(*field.address, field.value)) return std::nullopt;
  return field.label;
}

inline std::optional<Label> Checks::change_in(Name& name) const {
  if (is_untouched(name.dict, name.version)) return std::nullopt;
  if (!is_same(PyDict_GetItem(name.dict, name.name), name.value))
    return Label{name.owner, name.name};
  name.version = version_of(name.dict);
  return std::nullopt;
}

inline std::optional<Label> Checks::change_in(const Empty& empty) const {
  if (*empty.size == 0) return std::nullopt;
  return empty_containers_[empty.container].second;
}

inline std::optional<Label> Checks::change_in(Dict& dict) const {
  if (is_untouched(dict.dict, dict.version)) return std::nullopt;
  const auto at_key = [&](PyObject* key) {
    return dict.owner != nullptr ? Label{dict.owner, key} : dict.label;
  };
  PyObject* const* item = &items_[dict.items.begin];
  PyObject* const* const end = item + dict.items.size;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  bool holds_twin = false;
  for (Py_ssize_t position = 0; PyDict_Next(dict.dict, &position, &key, &value) != 0; item += 2) {
    if (item == end) return at_key(key);
    if (!is_same(key, item[0])) return at_key(item[0]);
    if (item[1] == nullptr || is_same(value, item[1])) continue;
    if (!is_private_twin(value, item[1])) return at_key(key);
    holds_twin = true;
  }
  if (item != end) return at_key(item[0]);
  // A twin has no check of its own, so it is compared again each time.
  dict.version = holds_twin ? 0 : version_of(dict.dict);
  return std::nullopt;
}

inline std::optional<Label> Checks::change_in(const List& list) const {
  if (PyList_GET_SIZE(list.list) != list.items.size) return list.label;
  for (uint32_t i = 0; i < list.items.size; ++i) {
    if (!is_same(PyList_GET_ITEM(list.list, i), items_[list.items.begin + i])) return list.label;
  }
  return std::nullopt;
}

inline std::optional<Label> Checks::change_in(const Tensor& known) const {
  const at::Tensor& tensor = tensor_in(known.object);
  const c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (impl == known.impl &&
      impl->unsafe_storage().unsafeGetStorageImpl() == known.storage._unsafe_get_target() &&
      known.metadata.describes(tensor) && impl->storage_offset() == known.offset) {
    return std::nullopt;
  }
  return known.label;
}

std::optional<Label> Checks::change_in(const Reading& reading) const {
  // Reading may run Python and so let another thread add checks, which moves this one.
  const Reading known = reading;
  const py::object expected = borrow(known.value);
  const py::object now = known.read(known.object);
  if (!known.as_members) {
    return same_value(now.ptr(), known.value) ? std::nullopt : std::optional(known.label);
  }
  const auto pair_at = [](PyObject* tuple, Py_ssize_t i) {
    return std::pair(PyTuple_GET_ITEM(tuple, i), PyTuple_GET_ITEM(tuple, i + 1));
  };
  std::set<std::pair<PyObject*, PyObject*>> present;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(now.ptr()); i += 2)
    present.insert(pair_at(now.ptr(), i));
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(known.value); i += 2) {
    if (!present.contains(pair_at(known.value, i))) return known.label;
  }
  return std::nullopt;
}

// Those that change most often come first.
template <class Visit>
void Checks::for_each_kind(Visit&& visit) {
  visit(dicts_) && visit(lists_) && visit(names_) && visit(empties_) && visit(fields_) &&
      visit(tensors_) && visit(readings_);
}

std::optional<Label> Checks::first_change() {
  std::optional<Label> change;
  for_each_kind([&](auto& checks) {
    for (size_t i = 0; i < checks.size(); ++i) {  // it may grow meanwhile
      if (const auto label = change_in(checks[i])) {
        change = label;
        return false;
      }
    }
    return true;
  });
  return change;
}

bool Checks::has_been_filled_in(const Dict& dict) const {
  if (2 * PyDict_GET_SIZE(dict.dict) > dict.items.size) return true;
  PyObject* const* item = &items_[dict.items.begin];
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0; PyDict_Next(dict.dict, &position, &key, &value) != 0; item += 2) {
    if (item[1] != nullptr && is_blank(item[1]) && !is_blank(value)) return true;
  }
  return false;
}

bool Checks::has_been_filled_in() {
  const auto is_filled_dict = [&](const Empty& empty) {
    return *empty.size != 0 && PyDict_Check(empty_containers_[empty.container].first);
  };
  return std::ranges::any_of(empties_, is_filled_dict) ||
         std::ranges::any_of(dicts_, [&](const Dict& dict) { return has_been_filled_in(dict); }) ||
         std::ranges::any_of(names_,
                             [&](Name& name) { return is_blank(name.value) && change_in(name); }) ||
         std::ranges::any_of(fields_, [&](const Field& field) {
           return is_blank(field.value) && change_in(field);
         });
}

std::vector<PyObject*> Checks::displaced() {
  std::vector<PyObject*> found;
  const auto add = [&](PyObject* known, PyObject* now) {
    if (known != nullptr && known != now) found.push_back(known);
  };
  for (const Field& field : fields_) add(field.value, *field.address);
  for (const Name& name : names_) add(name.value, PyDict_GetItem(name.dict, name.name));
  for (const List& list : lists_) {
    for (uint32_t i = 0; i < list.items.size; ++i) {
      add(items_[list.items.begin + i],
          i < PyList_GET_SIZE(list.list) ? PyList_GET_ITEM(list.list, i) : nullptr);
    }
  }
  for (Dict& dict : dicts_) {
    if (!change_in(dict)) continue;
    ska::flat_hash_set<PyObject*> present;
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0; PyDict_Next(dict.dict, &position, &key, &value) != 0;) {
      present.insert({key, value});
    }
    for (PyObject* item : std::span(items_).subspan(dict.items.begin, dict.items.size)) {
      if (item != nullptr && present.count(item) == 0) found.push_back(item);
    }
  }
  for (const Reading& reading : std::vector(readings_)) {
    if (change_in(reading)) add(reading.value, nullptr);
  }
  return found;
}

void Checks::drop_changed() {
  for_each_kind([&](auto& checks) {
    std::decay_t<decltype(checks)> unchanged;
    for (auto& check : std::decay_t<decltype(checks)>(checks)) {
      if (!change_in(check)) unchanged.push_back(std::move(check));
    }
    checks = std::move(unchanged);
    return true;
  });
}

std::vector<py::object> Checks::items_in(Span span) const {
  std::vector<py::object> items;
  items.reserve(span.size);
  for (uint32_t i = 0; i < span.size; ++i) items.push_back(borrow(items_[span.begin + i]));
  return items;
}

// Works on copies: what it overwrites may have a finalizer, which lets other threads in.
void Checks::restore(bool handler_ran) {
  // With other threads about, a change is known to be the pass's only by what it left there.
  PyThreadState* first = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
  const bool alone = !handler_ran && PyThreadState_Next(first) == nullptr;
  const auto is_ours = [&](PyObject* changed) { return alone || holds_stand_in(changed, 4); };
  for (const Field& field : std::vector(fields_)) {
    const bool is_class = field.value != nullptr && PyType_Check(field.value);
    if (change_in(field) && !is_class && is_ours(*field.address))
      Py_XSETREF(*field.address, Py_XNewRef(field.value));
  }
  for (Name& name : std::vector(names_)) {
    if (!change_in(name) || !is_ours(PyDict_GetItem(name.dict, name.name))) continue;
    checked(name.value != nullptr ? PyDict_SetItem(name.dict, name.name, name.value)
                                  : PyDict_DelItem(name.dict, name.name));
  }
  for (const Empty& empty : std::vector(empties_)) {
    PyObject* container = empty_containers_[empty.container].first;
    if (change_in(empty) && is_ours(container)) set_items(container, {});
  }
  for (Dict& dict : std::vector(dicts_)) {
    // PyTorch imports some of its code when it first runs without data.
    if (dict.dict == PyImport_GetModuleDict() || !change_in(dict) || !is_ours(dict.dict)) continue;
    std::vector<py::object> items = items_in(dict.items);
    for (size_t i = 0; i < items.size(); i += 2) {
      if (items[i + 1]) continue;
      PyObject* const left_out = PyDict_GetItem(dict.dict, items[i].ptr());
      items[i + 1] = borrow(left_out == nullptr ? Py_None : left_out);
    }
    set_items(dict.dict, items);
    if (dict.owner != nullptr) PyType_Modified(dict.owner);
  }
  for (const List& list : std::vector(lists_)) {
    if (change_in(list) && is_ours(list.list)) set_items(list.list, items_in(list.items));
  }
}

}  // namespace polytrace::python
