#include "orphans.h"

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <utility>

#include "engine.h"
#include "torch_objects.h"

namespace polytrace::python {
namespace {

// Leaving an object out only makes what it refers to look used.
constexpr size_t kMostFollowed = 1'000'000;

using Visitor = c10::function_ref<void(PyObject*)>;

// Classes and modules lead to the whole process.
bool is_worth_following(PyObject* object) {
  if (PyType_Check(object) || PyModule_Check(object) || PyBytes_Check(object)) return false;
  return PyObject_GC_IsTracked(object) != 0 || is_tensor(object) || PyDict_Check(object) ||
         PyObject_CheckBuffer(object) != 0;
}

int call_visitor(PyObject* referent, void* visitor) {
  if (referent != nullptr) (*static_cast<Visitor*>(visitor))(referent);
  return 0;
}

void for_each_referent(PyObject* object, Visitor visit) {
  static const py::handle engine_class = py::type::handle_of<Engine>();
  // What its snapshots keep is counted apart.
  if (py::type::handle_of(object).is(engine_class)) {
    const Engine& engine = py::handle(object).cast<Engine&>();
    if (engine.regions) engine.regions->traverse(call_visitor, &visit);
    return visit(engine.target.ptr());
  }
  if (PyObject_IS_GC(object) == 0) return;
  const auto unless_globals = [&](PyObject* referent) {
    const auto* function = reinterpret_cast<PyFunctionObject*>(object);
    if (!PyFunction_Check(object) ||
        (referent != function->func_globals && referent != function->func_builtins)) {
      visit(referent);
    }
  };
  Visitor filtered = unless_globals;
  Py_TYPE(object)->tp_traverse(object, call_visitor, &filtered);
}

}  // namespace

Orphans::Orphans(std::span<PyObject* const> displaced, const Snapshot* current,
                 std::span<const std::shared_ptr<Snapshot>> all) {
  gather(displaced, current);
  if (nodes_.empty()) return;
  const auto discount = [&](PyObject* object) {
    if (const auto node = nodes_.find(object); node != nodes_.end())
      --node->second.outside_references;
  };
  for (const auto& [object, node] : nodes_) {
    for_each_referent(object, discount);
    // Tapes and plans hold a tensor from C++, and all such holders share one reference.
    if (is_tensor(object) && tensor_in(object).use_count() > 1) discount(object);
  }
  for (const auto& snapshot : all) {
    for (const py::object& object : snapshot->checks.kept()) discount(object.ptr());
  }
  mark_those_in_use();
  found_any_ = std::ranges::any_of(nodes_, [](const auto& node) { return !node.second.in_use; });
}

void Orphans::gather(std::span<PyObject* const> displaced, const Snapshot* current) {
  std::vector<PyObject*> pending;
  const auto add = [&](PyObject* object) {
    if (nodes_.size() < kMostFollowed && is_worth_following(object) &&
        (current == nullptr || !current->reaches(object)) &&
        nodes_.emplace(object, Node{Py_REFCNT(object)}).second) {
      pending.push_back(object);
    }
  };
  for (PyObject* object : displaced) add(object);
  while (!pending.empty()) {
    PyObject* object = pending.back();
    pending.pop_back();
    for_each_referent(object, add);
  }
}

void Orphans::mark_those_in_use() {
  std::vector<PyObject*> pending;
  const auto mark = [&](PyObject* object) {
    const auto node = nodes_.find(object);
    if (node != nodes_.end() && !std::exchange(node->second.in_use, true))
      pending.push_back(object);
  };
  for (const auto& [object, node] : nodes_) {
    if (node.outside_references > 0) mark(object);
  }
  while (!pending.empty()) {
    PyObject* object = pending.back();
    pending.pop_back();
    for_each_referent(object, mark);
  }
}

bool Orphans::are_kept_by(const Snapshot& snapshot) const {
  return found_any_ && std::ranges::any_of(nodes_, [&](const auto& node) {
           return !node.second.in_use && !is_replaceable(node.first) &&
                  snapshot.reaches(node.first);
         });
}

std::vector<Snapshot::Anchor> Orphans::anchors_in(const Snapshot& snapshot) const {
  std::vector<Snapshot::Anchor> anchors;
  for (const auto& [object, node] : nodes_) {
    if (node.outside_references > 0 && snapshot.reaches(object))
      anchors.push_back({object, Py_REFCNT(object)});
  }
  return anchors;
}

}  // namespace polytrace::python
