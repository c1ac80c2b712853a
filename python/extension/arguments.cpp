#include "arguments.h"

#include <algorithm>

#include "function_modes.h"
#include "graph/hasher.h"
#include "runtime/keys.h"
#include "torch_objects.h"

namespace polytrace::python {
namespace {

using Kind = Tree::Kind;
using runtime::append_bytes;

void append_text(std::string& key, std::string_view text) {
  append_bytes(key, text.size());
  key += text;
}

void append_address(std::string& key, const void* address) {
  append_bytes(key, reinterpret_cast<uintptr_t>(address));
}

PyObject* address_of(const py::object& object) { return object.ptr(); }

}  // namespace

Arguments::Arguments(py::object call, const Snapshot* snapshot)
    : TreeReader(snapshot, trace::Reason::UnsupportedArgument), call_(std::move(call)) {
  tree_ = read(call_.ptr());
  signature_.state = snapshot == nullptr ? runtime::kUnknownState : snapshot->id;
  signature_.family = graph::hash_bytes(outline_);
  signature_.key += default_device() + numbers_;
  if (snapshot != nullptr) signature_.inputs.weights = snapshot->slots.tensors();
}

std::optional<Tree> Arguments::read_leaf(PyObject* object) {
  std::string& key = signature_.key;
  if (is_generator(object)) {
    auto& generators = signature_.inputs.generators;
    const size_t index = std::ranges::find(generators, generator_in(object)) - generators.begin();
    if (index == generators.size()) generators.push_back(generator_in(object));
    key += 'g';
    append_bytes(key, index);
    return Tree{Kind::Constant, object};
  }
  if (!is_tensor(object)) return std::nullopt;
  if (!is_plain_tensor(object))
    throw trace::Refused(trace::Reason::UnsupportedTensor, "a " + class_name(object));
  if (has_attributes(object)) refuse("a tensor with attributes of its own");
  const auto index =
      static_cast<uint32_t>(std::ranges::find(tensors_, object, address_of) - tensors_.begin());
  if (index == tensors_.size()) {
    tensors_.push_back(borrow(object));
    signature_.inputs.tensors.push_back(tensor_in(object));
  }
  key += 't';
  append_bytes(key, index);
  append_address(key, Py_TYPE(object));
  addressed_.push_back(borrow(as_object(Py_TYPE(object))));
  return Tree{Kind::Leaf, nullptr, index};
}

Tree Arguments::read_constant(PyObject* object, bool by_identity) {
  std::string& key = signature_.key;
  key += by_identity ? 'i' : 'v';
  append_address(key, Py_TYPE(object));
  if (PyBool_Check(object) || object == Py_None) {
    append_address(key, object);
    append_address(outline_, object);
  } else if (const auto number = number_in(object); number && !by_identity) {
    if (number->isInt()) append_bytes(numbers_, number->toInt());
    if (number->isDouble()) append_bytes(numbers_, number->toDouble());
  } else if (PyUnicode_CheckExact(object)) {
    append_bytes(key, static_cast<int>(PyUnicode_KIND(object)));
    append_text(key, {static_cast<const char*>(PyUnicode_DATA(object)),
                      static_cast<size_t>(PyUnicode_GET_LENGTH(object) * PyUnicode_KIND(object))});
  } else if (by_identity || PyCode_Check(object) || PyDict_Check(object) ||
             is_torch_singleton(object)) {
    append_address(key, object);
    (by_identity ? roots_ : addressed_).push_back(borrow(object));
  } else if (PyObject_CheckBuffer(object) != 0) {
    append_text(numbers_, py::bytes(py::memoryview(borrow(object)).attr("tobytes")()));
  } else {
    append_text(numbers_, text_of(py::repr(object).ptr()));
  }
  return {Kind::Constant, object};
}

void Arguments::note(const Tree& tree, bool closing) {
  std::string& key = signature_.key;
  key += closing ? ')' : '(';
  if (closing) return;
  append_bytes(key, tree.kind);
  append_bytes(key, tree.index);
  append_address(key, tree.object);
  append_address(outline_, tree.object);
  const auto* type = reinterpret_cast<PyTypeObject*>(tree.object);
  if (type != nullptr && (type->tp_flags & Py_TPFLAGS_HEAPTYPE) != 0)
    roots_.push_back(borrow(tree.object));
}

void Arguments::note_contents(const Tree& tree, Contents&& contents) {
  if (tree.kind != Kind::Mutable && tree.kind != Kind::Function) {
    other_contents_.push_back(std::move(contents));
    return;
  }
  contents_.resize(containers_.size());
  contents_[tree.index] = {tree.kind, std::move(contents)};
}

bool Arguments::root_in(Snapshot& snapshot) const {
  bool grew = false;
  for (const py::object& root : roots_) {
    grew = grew || !snapshot.contains(root.ptr());
    snapshot.add_root(root.ptr());
  }
  for (const py::object& object : addressed_) snapshot.hold(object.ptr());
  return grew;
}

void Arguments::check_apart_from(const Snapshot& snapshot) const {
  const auto in_state = [&](const py::object& object) { return snapshot.reaches(object.ptr()); };
  const auto is_held = [&](const at::Generator& generator) { return snapshot.holds(generator); };
  if (std::ranges::any_of(tensors_, in_state) || std::ranges::any_of(containers_, in_state) ||
      std::ranges::any_of(signature_.inputs.generators, is_held)) {
    refuse("the model also reaches it by another way, which later calls take into account");
  }
  if (std::ranges::any_of(tensors_, has_attributes, address_of)) {
    throw trace::Refused(trace::Reason::ChangesState, "it sets an attribute on an argument tensor");
  }
}

std::vector<uint32_t> Arguments::changed_containers() const {
  std::vector<uint32_t> changed;
  for (uint32_t number = 0; number < contents_.size(); ++number) {
    const auto& [kind, before] = contents_[number];
    Contents now = contents_of(containers_[number].ptr());
    if (kind == Kind::Function) now.items = before.items;
    if (!now.same_as(before)) changed.push_back(number);
  }
  return changed;
}

py::object Arguments::rebuild(std::span<const at::Tensor> tensors) const {
  std::vector<py::object> leaves;
  for (const at::Tensor& tensor : tensors) leaves.push_back(to_python(tensor));
  Containers containers;
  return build(tree_, leaves, containers);
}

std::vector<std::string> Arguments::input_names(const std::vector<std::string>& parameters) const {
  std::vector<std::string> names(tensors_.size());
  const std::vector<Tree>& positional = tree_.items[0].items;
  for (size_t i = 0; i < positional.size(); ++i) {
    name_inputs(
        positional[i],
        i < parameters.size() ? parameters[i] : c10::str("args[", i - parameters.size(), "]"),
        names);
  }
  name_inputs(tree_.items[1], "", names);
  return names;
}

void Arguments::name_inputs(const Tree& tree, const std::string& path,
                            std::vector<std::string>& names) const {
  if (tree.kind == Kind::Leaf && names[tree.index].empty()) names[tree.index] = path;
  const auto name_pairs = [&](const std::vector<Tree>& pairs) {
    for (size_t i = 0; i + 1 < pairs.size(); i += 2) {
      const std::string_view key = pairs[i].kind == Kind::Constant ? text_of(pairs[i].object) : "";
      name_inputs(pairs[i], c10::str(path, ".keys[", i / 2, "]"), names);
      name_inputs(pairs[i + 1],
                  key.empty() ? c10::str(path, "[", i / 2, "]")
                              : c10::str(path, path.empty() ? "" : ".", key),
                  names);
    }
  };
  name_pairs(tree.attributes);
  if (tree.kind == Kind::Mutable &&
      PyType_IsSubtype(reinterpret_cast<PyTypeObject*>(tree.object), &PyDict_Type) != 0) {
    return name_pairs(tree.items);
  }
  for (size_t i = 0; i < tree.items.size(); ++i)
    name_inputs(tree.items[i], c10::str(path, "[", i, "]"), names);
}

}  // namespace polytrace::python
