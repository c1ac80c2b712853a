// Everything that a model could read, found by walking its objects and following its code.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <deque>
#include <optional>
#include <set>
#include <unordered_map>
#include <vector>

#include "checks.h"
#include "policy.h"
#include "runtime/call.h"
#include "trace/refusal.h"

namespace polytrace::python {

// It only grows: what a later call adds makes earlier bindings stricter, never wrong.
class Snapshot {
 public:
  explicit Snapshot(PyObject* model);

  const runtime::StateId id;
  Checks checks;

  // Guards an object and all that it reaches.
  void add_root(PyObject* object);
  // Guards what a function is about to read. Called before its first line runs.
  policy::Code enter(PyCodeObject* code, PyObject* globals);
  // Guards a module that the running code has been handed.
  void add_module(PyObject* module);
  // Guards the global setting that a built-in function depends on.
  void add_setting(PyObject* getter);
  // Each picks up what has appeared since the last look.
  void catch_up_with_imports();
  void catch_up_with_memos();
  // Keeps a constant of a result alive.
  void hold(PyObject* constant);

  bool contains(PyObject* object) const { return seen_.count(object) != 0; }
  bool holds_memory_of(const at::Tensor& tensor) const;
  bool holds(const at::Generator& generator) const;
  // Set once the walk has met something that no check can cover.
  const std::optional<trace::Refusal>& refusal() const { return refusal_; }
  // Calls keep bringing new objects to guard, so it is time to start again.
  bool is_bloated() const;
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
  void visit_class(PyTypeObject* type);
  void visit_function(PyObject* function, Label label);
  void visit_closure(PyObject* function);
  void visit_tensor(PyObject* tensor, Label label);
  void visit_logger(PyObject* logger);
  void visit_native(PyObject* object, Label label);
  void visit_memo(size_t index);
  void reach_items(PyObject* tuple, Label label);
  void refuse(std::string detail, trace::Reason reason = trace::Reason::UnguardableState);

  void discover(PyCodeObject* code, PyObject* globals);
  void resolve_imports(PyCodeObject* code, PyObject* globals);
  // Guards `name` in a namespace, once. Returns its value, or null.
  PyObject* guard_name(PyObject* dict, PyObject* name);
  // Guards the attributes that one code object names, in a module and the modules it leads to.
  void follow_module(PyObject* module, const std::vector<PyObject*>& attributes);
  // For a module that any code might get hold of.
  void follow_module_everywhere(PyObject* module);
  void guard_if_present(PyObject* module, PyObject* name);

  std::deque<Pending> pending_;
  ska::flat_hash_set<PyObject*> seen_;
  ska::flat_hash_set<PyObject*> held_;
  ska::flat_hash_set<const void*> storages_and_generators_;
  std::unordered_map<PyCodeObject*, CodeRecord> code_;
  std::vector<PyCodeObject*> entered_;
  std::unordered_map<PyObject*, ModuleRecord> namespaces_;
  std::vector<PyObject*> open_modules_;
  std::vector<PyObject*> attribute_names_;
  ska::flat_hash_set<PyObject*> attribute_name_set_;
  std::vector<Import> imports_;
  std::vector<Memo> memos_;
  size_t roots_ = 0;
  std::optional<trace::Refusal> refusal_;
};

}  // namespace polytrace::python
