#include "result.h"

#include "detours.h"
#include "runtime/keys.h"
#include "torch_objects.h"

namespace polytrace::python {
namespace {

using Kind = Tree::Kind;

struct Blueprint {
  std::vector<Tree> writes;  // each names by its `index` the container that it refills
  Tree result;
  MemoUses memo_uses;
};

class ResultReader final : private TreeReader {
 public:
  ResultReader(const Snapshot& snapshot, Snapshot* keeper)
      : TreeReader(&snapshot, trace::Reason::UnsupportedResult), keeper_(keeper) {}

  runtime::Outcome read_all(PyObject* result, const Arguments& arguments) && {
    for (const py::object& container : arguments.containers()) enroll(container.ptr());
    auto blueprint = std::make_shared<Blueprint>();
    for (const uint32_t number : arguments.changed_containers()) {
      structure() += c10::str("argument", number, "=(");
      Tree& write = blueprint->writes.emplace_back(Tree{Kind::Mutable, nullptr, number});
      read_contents(contents_of(arguments.containers()[number].ptr()), write);
    }
    blueprint->result = read(result);
    if (keeper_ != nullptr) blueprint->memo_uses = Detours::latest_memo_uses(*keeper_);
    outcome_.recipe.detail = std::move(blueprint);
    return std::move(outcome_);
  }

 private:
  std::string& structure() { return outcome_.recipe.structure; }

  std::optional<Tree> read_leaf(PyObject* object) override {
    auto& outputs = outcome_.outputs;
    const auto index = static_cast<uint32_t>(outputs.size());
    if (auto number = number_in(object)) {
      structure() += "number ";
      outputs.push_back(*std::move(number));
    } else if (is_tensor(object)) {
      const py::object attributes = instance_dict(object);
      if (!is_plain_tensor(object) || PyDict_GET_SIZE(attributes.ptr()) != 0) {
        refuse("a " + class_name(object) + " with a class or attributes of its own");
      }
      structure() += "tensor ";
      outputs.emplace_back(tensor_in(object));
    } else {
      return std::nullopt;
    }
    return Tree{Kind::Leaf, nullptr, index};
  }

  Tree read_constant(PyObject* object, bool by_identity) override {
    py::object constant = borrow(object);
    if (by_identity && !snapshot_->reaches(object) && !PyType_Check(object) &&
        !PyCFunction_Check(object)) {
      refuse("a " + class_name(object) + " made during the call");
    }
    if (by_identity || PyCode_Check(object) || PyDict_Check(object)) {
      structure() += class_name(object) + " ";
      runtime::append_bytes(outcome_.recipe.identities, reinterpret_cast<uintptr_t>(object));
    } else {
      structure() += py::repr(constant).cast<std::string>() + " ";
    }
    if (PyUnicode_CheckExact(object)) {
      PyObject* interned = constant.release().ptr();
      PyUnicode_InternInPlace(&interned);
      constant = py::reinterpret_steal<py::object>(interned);
    }
    if (keeper_ != nullptr) keeper_->hold(constant.ptr());
    return {Kind::Constant, constant.ptr()};
  }

  void note(const Tree& tree, bool closing) override {
    if (closing) {
      // Once after the items and once after the attributes.
      structure() += ')';
    } else if (tree.kind == Kind::Repeat) {
      structure() += c10::str("object", tree.index, " ");
    } else {
      structure() += c10::str(reinterpret_cast<PyTypeObject*>(tree.object)->tp_name, "((");
      runtime::append_bytes(outcome_.recipe.identities, reinterpret_cast<uintptr_t>(tree.object));
      if (keeper_ != nullptr) keeper_->hold(tree.object);
    }
  }

  Snapshot* keeper_;
  runtime::Outcome outcome_;
};

using NamedOutputs = std::vector<std::pair<std::string, size_t>>;

// An output class of diffusers or transformers holds each tensor as an item and as an attribute.
void name_outputs(const Tree& tree, const std::string& path, NamedOutputs& found) {
  if (tree.kind == Kind::Leaf &&
      std::ranges::count(found, path, &NamedOutputs::value_type::first) == 0) {
    found.emplace_back(path, tree.index);
  }
  const auto name_pairs = [&](const std::vector<Tree>& pairs) {
    for (size_t i = 0; i + 1 < pairs.size(); i += 2) {
      const std::string_view key = pairs[i].kind == Kind::Constant ? text_of(pairs[i].object) : "";
      name_outputs(pairs[i + 1],
                   key.empty() ? c10::str(path, "[", i, "]") : c10::str(path, ".", key), found);
    }
  };
  if (tree.kind == Kind::Mutable && tree.object != nullptr &&
      PyType_IsSubtype(reinterpret_cast<PyTypeObject*>(tree.object), &PyDict_Type) != 0) {
    name_pairs(tree.items);
  } else {
    for (size_t i = 0; i < tree.items.size(); ++i) {
      name_outputs(tree.items[i], c10::str(path, "[", i, "]"), found);
    }
  }
  name_pairs(tree.attributes);
}

}  // namespace

NamedOutputs named_outputs(const runtime::Recipe& recipe) {
  NamedOutputs found;
  name_outputs(static_cast<const Blueprint*>(recipe.detail.get())->result, "", found);
  return found;
}

runtime::Outcome take_apart(PyObject* result, const Arguments& arguments, const Snapshot& snapshot,
                            Snapshot* keeper) {
  return ResultReader(snapshot, keeper).read_all(result, arguments);
}

py::object put_together(const runtime::Recipe& recipe, const std::vector<c10::IValue>& outputs,
                        const Arguments& arguments) {
  const auto& blueprint = *static_cast<const Blueprint*>(recipe.detail.get());
  use_again(blueprint.memo_uses);
  std::vector<py::object> leaves;
  leaves.reserve(outputs.size());
  for (const c10::IValue& output : outputs) leaves.push_back(to_python(output));
  Containers containers = arguments.containers();
  for (const Tree& write : blueprint.writes) {
    refill(arguments.containers()[write.index].ptr(), write, leaves, containers);
  }
  return build(blueprint.result, leaves, containers);
}

}  // namespace polytrace::python
