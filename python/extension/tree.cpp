#include "tree.h"

#include "policy.h"
#include "torch_objects.h"

namespace polytrace::python {
namespace {

using Kind = Tree::Kind;

constexpr size_t kMostNodes = 100'000;
constexpr int kDeepestNesting = 100;

enum FunctionItem : uint8_t { kCode, kGlobals, kDefaults, kKeywordDefaults, kClosure };

py::object or_none(PyObject* object) { return object == nullptr ? py::none() : borrow(object); }

bool is_value(PyObject* object) {
  return object == Py_None || object == Py_Ellipsis || PyBool_Check(object) ||
         PyLong_CheckExact(object) || PyFloat_CheckExact(object) || PyUnicode_CheckExact(object) ||
         PyBytes_CheckExact(object) || PyComplex_CheckExact(object) || PyRange_Check(object) ||
         device_in(object) || is_torch_singleton(object);
}

// A function at the top of a module is made once, where a closure or a lambda is made again.
bool is_made_once(PyObject* function) {
  return text_of(reinterpret_cast<PyFunctionObject*>(function)->func_qualname).find('<') ==
         std::string_view::npos;
}

std::vector<py::object> build_all(const std::vector<Tree>& trees,
                                  std::span<const py::object> leaves, Containers& containers) {
  std::vector<py::object> objects;
  objects.reserve(trees.size());
  for (const Tree& tree : trees) objects.push_back(build(tree, leaves, containers));
  return objects;
}

py::tuple to_tuple(const std::vector<py::object>& items) {
  py::tuple tuple(items.size());
  for (size_t i = 0; i < items.size(); ++i) tuple[i] = items[i];
  return tuple;
}

// Runs the constructor of the nearest class written in C, and none written in Python.
py::object allocate(PyObject* class_object, const py::tuple& arguments) {
  auto* type = reinterpret_cast<PyTypeObject*>(class_object);
  const PyTypeObject* native = native_base(type);
  if (native == &PyBaseObject_Type) return checked(type->tp_alloc(type, 0));
  return checked(native->tp_new(type, arguments.ptr(), nullptr));
}

py::object build_function(const std::vector<py::object>& items) {
  py::object function = checked(PyFunction_New(items[kCode].ptr(), items[kGlobals].ptr()));
  checked(PyFunction_SetDefaults(function.ptr(), items[kDefaults].ptr()));
  checked(PyFunction_SetKwDefaults(function.ptr(), items[kKeywordDefaults].ptr()));
  checked(PyFunction_SetClosure(function.ptr(), items[kClosure].ptr()));
  return function;
}

void place(Containers& containers, uint32_t index, const py::object& container) {
  if (containers.size() <= index) containers.resize(index + 1);
  containers[index] = container;
}

}  // namespace

py::object build(const Tree& tree, std::span<const py::object> leaves, Containers& containers) {
  if (tree.kind == Kind::Constant) return borrow(tree.object);
  if (tree.kind == Kind::Leaf) return leaves[tree.index];
  if (tree.kind == Kind::Repeat) {
    if (tree.index >= containers.size() || !containers[tree.index]) {
      throw trace::Refused(trace::Reason::UnsupportedArgument, "a function that refers to itself");
    }
    return containers[tree.index];
  }
  if (tree.kind == Kind::Mutable) {
    py::object container = allocate(tree.object, py::tuple());
    place(containers, tree.index, container);
    refill(container.ptr(), tree, leaves, containers);
    return container;
  }
  const std::vector<py::object> items = build_all(tree.items, leaves, containers);
  py::object made;
  if (tree.kind == Kind::Tuple) {
    made = allocate(tree.object, py::make_tuple(to_tuple(items)));
  } else if (tree.kind == Kind::Function) {
    made = build_function(items);
    place(containers, tree.index, made);
  } else if (items.size() == 3 && tree.object != as_object(&PySlice_Type)) {
    made = py::handle(tree.object)(items[0], *items[1], **items[2]);
  } else {
    made = py::handle(tree.object)(*to_tuple(items));
  }
  if (!tree.attributes.empty())
    set_attributes(made.ptr(), build_all(tree.attributes, leaves, containers));
  return made;
}

void refill(PyObject* container, const Tree& tree, std::span<const py::object> leaves,
            Containers& containers) {
  set_items(container, build_all(tree.items, leaves, containers));
  set_attributes(container, build_all(tree.attributes, leaves, containers));
}

void TreeReader::refuse(const std::string& detail) const { throw trace::Refused(reason_, detail); }

uint32_t TreeReader::enroll(PyObject* container) {
  const auto number = static_cast<uint32_t>(containers_.size());
  number_of_.emplace(container, number);
  containers_.push_back(borrow(container));
  return number;
}

Tree TreeReader::read(PyObject* object) {
  if (++count_ > kMostNodes) refuse(c10::str("more than ", kMostNodes, " parts"));
  const bool in_state = snapshot_ != nullptr && snapshot_->reaches(object);
  if (!in_state) {
    if (auto leaf = read_leaf(object)) return *std::move(leaf);
  }
  if (is_value(object)) return read_constant(object, /*by_identity=*/false);
  if (in_state && !PyTuple_Check(object)) return read_constant(object, /*by_identity=*/true);
  if (const auto known = number_of_.find(object); known != number_of_.end()) {
    Tree repeat{Kind::Repeat, nullptr, known->second};
    note(repeat, /*closing=*/false);
    return repeat;
  }
  if (++depth_ > kDeepestNesting) refuse(c10::str("it nests more than ", kDeepestNesting, " deep"));
  Tree tree = read_container(object);
  --depth_;
  return tree;
}

Tree TreeReader::read_container(PyObject* object) {
  PyTypeObject* const native = native_base(Py_TYPE(object));
  Tree tree{Kind::Mutable, as_object(Py_TYPE(object))};
  const bool is_builtin = native == &PyList_Type || native == &PyDict_Type ||
                          native == &PySet_Type || native == &PyODict_Type ||
                          native == &PyCell_Type;
  Contents contents;
  // A copy of an object with `__del__` would let go of what the original still holds.
  const bool finalizes = Py_TYPE(object)->tp_finalize != native->tp_finalize;
  if (finalizes ||
      (!is_builtin && (policy::is_guarded_by_identity(object) || policy::is_opaque(object) ||
                       (PyFunction_Check(object) && is_made_once(object))))) {
    return read_constant(object, /*by_identity=*/true);
  }
  if (is_builtin || policy::is_plain_base(native)) {
    tree.index = enroll(object);
    contents = contents_of(object);
  } else if (PyTuple_Check(object) || native == &PyFrozenSet_Type) {
    tree.kind = Kind::Tuple;
    contents = contents_of(object);
  } else if (PyFunction_Check(object)) {
    const auto& function = *reinterpret_cast<PyFunctionObject*>(object);
    tree.kind = Kind::Function;
    tree.index = enroll(object);
    contents = contents_of(object);
    contents.items = {or_none(function.func_defaults), or_none(function.func_kwdefaults),
                      or_none(function.func_closure)};
  } else if (PyMethod_Check(object)) {
    tree.kind = Kind::Constructed;
    contents.items = {borrow(PyMethod_GET_FUNCTION(object)), borrow(PyMethod_GET_SELF(object))};
  } else if (PySlice_Check(object)) {
    const auto& slice = *reinterpret_cast<PySliceObject*>(object);
    tree.kind = Kind::Constructed;
    contents.items = {borrow(slice.start), borrow(slice.stop), borrow(slice.step)};
  } else if (policy::is_partial(object)) {
    const py::handle partial = object;
    tree.kind = Kind::Constructed;
    contents = contents_of(object);
    contents.items = {partial.attr("func"), partial.attr("args"), partial.attr("keywords")};
  } else {
    const policy::Holder holder = policy::holder_of(native);
    if (holder == policy::Holder::Scalar) return read_constant(object, /*by_identity=*/false);
    if (holder != policy::Holder::Memo) refuse("a " + class_name(object));
    return read_constant(object, /*by_identity=*/true);
  }
  note(tree, /*closing=*/false);
  if (tree.kind == Kind::Function) {
    tree.items.push_back(read_constant(PyFunction_GET_CODE(object), /*by_identity=*/false));
    tree.items.push_back(read_constant(PyFunction_GET_GLOBALS(object), /*by_identity=*/false));
  }
  read_contents(contents, tree);
  note_contents(tree, std::move(contents));
  return tree;
}

void TreeReader::read_contents(const Contents& contents, Tree& tree) {
  for (const py::object& item : contents.items) tree.items.push_back(read(item.ptr()));
  note(tree, /*closing=*/true);
  for (const py::object& item : contents.attributes) tree.attributes.push_back(read(item.ptr()));
  note(tree, /*closing=*/true);
}

}  // namespace polytrace::python
