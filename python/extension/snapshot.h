// Everything that a model could read, found by walking its objects and following its code.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <deque>
#include <optional>
#include <set>
#include <span>
#include <unordered_map>
#include <vector>

#include "bytecode.h"
#include "checks.h"
#include "policy.h"
#include "runtime/call.h"
#include "trace/refusal.h"
#include "weight_slots.h"

namespace polytrace::python {

// It only grows: what a later call adds makes earlier bindings stricter, never wrong.
class Snapshot {
 public:
  // An object that the model has let go of and someone else holds, with its reference count.
  struct Anchor {
    PyObject* object;
    Py_ssize_t references;
  };

  // The attributes of `region`, unless it is null, are guarded only once they are read.
  // Hooks hang their state there, which the module's own code never sees.
  Snapshot(PyObject* model, PyObject* region);

  const runtime::StateId id;
  PyObject* const region;
  Checks checks;
  WeightSlots slots;

  // What is no longer as it was, if anything.
  std::optional<Label> first_change();

  // Guards an object and all that it reaches.
  void add_root(PyObject* object);
  // Guards what a function is about to read. Called before its first line runs.
  policy::Code enter(PyCodeObject* code, PyObject* globals);
  // Guards a module that `code` has been handed, and what the code names in it.
  void add_module(PyObject* module, PyCodeObject* code, PyObject* globals);
  // Guards a name that code of this kind is about to look up or assign in a module.
  void add_lookup(PyObject* module, PyObject* name, policy::Code kind);
  // Guards one attribute of the region, or with null all of them.
  void add_attribute(PyObject* name);
  // Guards the global setting that a built-in function or class depends on.
  void add_setting(PyObject* getter);
  // Guards whether `type` counts as a subclass of an abstract class.
  void add_subclass_test(PyObject* abstract, PyObject* type);
  // Each picks up what has appeared since the last look.
  void catch_up_with_imports();
  void catch_up_with_memos();
  // Keeps a constant of a result alive.
  void hold(PyObject* constant);

  bool contains(PyObject* object) const { return seen_.count(object) != 0; }
  // The same, or it is in a slot.
  bool reaches(PyObject* object) const { return contains(object) || slots.has(object); }
  bool holds_memory_of(const at::Tensor& tensor) const;
  // Whether the model can write to its memory through an array, which no operation would show.
  bool has_array_over(const at::Tensor& tensor) const;
  bool holds(const at::Generator& generator) const;
  // Set once the walk has met something that no check can cover.
  const std::optional<trace::Refusal>& refusal() const { return refusal_; }
  // For one that was interrupted as it grew, and may have gaps.
  void abandon();
  // It is abandoned, or calls keep bringing new objects to guard, so it is time to start again.
  bool is_spent() const;
  // Notes what keeps its objects in use while `current` holds, so that it need not be searched for
  // orphans until a count changes.
  void anchor_beside(const Snapshot* current, std::vector<Anchor> anchors);
  bool is_anchored_beside(const Snapshot* current) const;
  // What the model refers to only weakly. Checking it keeps it alive, which nothing else may do.
  const std::vector<PyObject*>& weak_targets() const { return weak_targets_; }
  void anchor_weak_targets(std::vector<Anchor> anchors);
  bool are_weak_targets_anchored() const;
  // The line that most likely changed what `label` names, or nothing.
  std::string line_changing(const Label& label) const;

 private:
  struct Pending {
    PyObject* object;
    Label label;
  };
  struct CodeRecord {
    PyObject* globals = nullptr;  // set once it is entered
    policy::Code kind = policy::Code::Model;
    std::vector<PyObject*> functions;  // those seen before it was entered
  };
  struct ModuleRecord {
    ska::flat_hash_set<PyObject*> names;
    ska::flat_hash_set<PyObject*> shallow_names;
    bool is_whole = false;
    std::optional<bool> is_library;
  };
  struct Import {
    PyCodeObject* code;
    PyObject* globals;
  };
  struct Memo {
    PyObject* function;
    Label label;
    std::set<std::pair<PyObject*, PyObject*>> known;
  };

  void reach(PyObject* object, Label label);
  void reach_module(PyObject* module, Label label);
  void drain();
  void visit(PyObject* object, Label label);
  void visit_attributes(PyObject* object, Label label);
  void visit_dict(PyObject* dict, Label label, PyTypeObject* owner);
  void visit_slot(PyObject* dict, PyObject* name, PyObject* tensor, Label label);
  void visit_class(PyTypeObject* type);
  void visit_library_class(PyTypeObject* type);
  void visit_function(PyObject* function, Label label);
  void visit_closure(PyObject* function);
  void visit_tensor(PyObject* tensor, Label label);
  void visit_logger(PyObject* logger);
  void visit_native(PyObject* object, Label label);
  void note_array(PyObject* array);
  void visit_memo(size_t index);
  void reach_tensors_in(PyObject* key, Label label);
  void reach_items(PyObject* tuple, Label label);
  void refuse(std::string detail, trace::Reason reason = trace::Reason::UnguardableState);

  void discover(PyCodeObject* code, PyObject* globals);
  void discover_in_library(PyCodeObject* code, PyObject* globals);
  void resolve_imports(PyCodeObject* code, PyObject* globals);
  // Guards `name` in a namespace, once. Returns its value, or null.
  PyObject* guard_name(PyObject* dict, PyObject* name);
  // Guards which object the name stands for, and looks into it only if it is code.
  PyObject* guard_shallowly(PyObject* dict, PyObject* name);
  void guard_namespace(PyObject* dict);
  // Guards the attributes that one code object names, in a module and the modules it leads to.
  void follow_module(PyObject* module, const CodeNames& names);
  // For code that picks from `sys.modules`.
  void follow_any_module(const std::vector<PyObject*>& attributes);
  // For a module that any code might get hold of.
  void follow_module_everywhere(PyObject* module);
  // The same for a library's module, whose data are not looked into.
  void follow_library_everywhere(PyObject* module);
  void guard_in_library(PyObject* module, PyObject* name);
  void guard_if_present(PyObject* module, PyObject* name);

  std::deque<Pending> pending_;
  ska::flat_hash_set<PyObject*> seen_;
  ska::flat_hash_set<PyObject*> held_;
  ska::flat_hash_set<const void*> storages_and_generators_;
  std::unordered_map<PyCodeObject*, CodeRecord> code_;
  std::vector<PyCodeObject*> entered_;
  std::unordered_map<PyObject*, ModuleRecord> namespaces_;
  std::vector<PyObject*> open_modules_;
  std::vector<PyObject*> open_libraries_;
  std::vector<PyObject*> attribute_names_;
  ska::flat_hash_set<PyObject*> attribute_name_set_;
  std::vector<Import> imports_;
  std::vector<Memo> memos_;
  std::vector<std::span<const char>> arrays_;  // their memory
  std::set<std::pair<PyObject*, PyObject*>> subclass_tests_;
  std::vector<Pending> weakly_reached_;  // visited last, to see whether other ways lead there
  std::vector<PyObject*> weak_targets_;
  std::vector<Anchor> weak_anchors_;
  std::vector<Anchor> anchors_;
  runtime::StateId anchored_beside_ = runtime::kUnknownState;
  py::handle deferred_;  // the region's dict, until all of it is guarded
  ska::flat_hash_set<PyObject*> attributes_read_;
  size_t roots_ = 0;
  bool abandoned_ = false;
  std::optional<trace::Refusal> refusal_;
};

}  // namespace polytrace::python
