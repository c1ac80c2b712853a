// Facts about Python objects that can be tested again quickly.
#pragma once

#include <c10/core/Storage.h>

#include <optional>
#include <string>
#include <vector>

#include "objects.h"
#include "trace/tape.h"

namespace polytrace::python {

// How the model reaches an object, for messages: `Block.scale`. Both are borrowed, and may be null.
struct Label {
  PyTypeObject* owner = nullptr;
  PyObject* name = nullptr;

  std::string text() const;
};

// Whether a check may accept an equal one in its place.
bool is_replaceable(PyObject* object);

class Checks {
 public:
  // Gives a new reference to what an object stands for now.
  using Reader = py::object (*)(PyObject*);

  // Everything that a check mentions is kept alive here, so that no address is reused.
  PyObject* keep(py::object object);
  // The same, unless it has been given an equal one before. Returns the one that it keeps.
  PyObject* keep_once(py::object object);
  const std::vector<py::object>& kept() const { return kept_; }
  int traverse(visitproc visit, void* arg) const;

  // The pointer at `address`, in an object that is kept.
  void add_field(PyObject** address, Label label);
  // One key of a dict, present or not. Returns its value.
  PyObject* add_name(PyObject* dict, PyObject* name, Label label = {});
  // All keys and values, in order. With `owner`, they are that class's or its instance's
  // attributes. The values for which `is_left_out` holds are someone else's to check.
  void add_dict(PyObject* dict, Label label, PyTypeObject* owner,
                bool (*is_left_out)(PyObject* key, PyObject* value) = nullptr);
  void add_empty_set(PyObject* set, Label label);
  void add_list(PyObject* list, Label label);
  void add_tensor(PyObject* tensor, Label label);
  // Returns what was read.
  PyObject* add_reading(PyObject* object, Reader read, Label label);
  // The keys and values in `members`, which alternate, stay among those that `read` gives.
  void add_membership(PyObject* object, Reader read, py::object members, Label label);

  // What is no longer as it was, if anything.
  std::optional<Label> first_change();
  // Whether a dict has gained a key, or something stands where None or False stood.
  bool has_been_filled_in();
  // The objects that are no longer where they were. They are among those kept.
  std::vector<PyObject*> displaced();
  // Puts back what can be: fields, names, dicts and lists. `handler_ran` tells that a signal's
  // handler may have made some of the changes.
  void restore(bool handler_ran);
  // Stops checking whatever has changed.
  void drop_changed();

 private:
  struct Span {
    uint32_t begin = 0;
    uint32_t size = 0;
  };
  struct Field {
    PyObject** address;
    PyObject* value;
    Label label;
  };
  struct Name {
    PyObject* dict;
    PyObject* name;
    PyObject* value;
    uint64_t version;
    PyTypeObject* owner;
  };
  // Most containers are a module's empty tables of hooks, so these are kept small.
  struct Empty {
    const Py_ssize_t* size;
    size_t container;
  };
  struct Dict {
    PyObject* dict;
    uint64_t version;
    Span items;
    Label label;
    PyTypeObject* owner;
  };
  struct List {
    PyObject* list;
    Span items;
    Label label;
  };
  struct Tensor {
    PyObject* object;
    const c10::TensorImpl* impl;
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    int64_t offset;
    ir::Metadata metadata;
    Label label;
  };
  struct Reading {
    PyObject* object;
    Reader read;
    PyObject* value;
    bool as_members;
    Label label;
  };

  std::optional<Label> change_in(const Field& field) const;
  std::optional<Label> change_in(Name& name) const;
  std::optional<Label> change_in(const Empty& empty) const;
  std::optional<Label> change_in(Dict& dict) const;
  std::optional<Label> change_in(const List& list) const;
  std::optional<Label> change_in(const Tensor& tensor) const;
  std::optional<Label> change_in(const Reading& reading) const;
  template <class Visit>
  void for_each_kind(Visit&& visit);
  void add_empty(PyObject* container, const Py_ssize_t& size, Label label);
  std::vector<py::object> items_in(Span span) const;
  bool has_been_filled_in(const Dict& dict) const;

  std::vector<py::object> kept_;
  std::vector<PyObject*> kept_once_;
  std::vector<PyObject*> items_;
  std::vector<std::pair<PyObject*, Label>> empty_containers_;
  std::vector<Field> fields_;
  std::vector<Name> names_;
  std::vector<Empty> empties_;
  std::vector<Dict> dicts_;
  std::vector<List> lists_;
  std::vector<Tensor> tensors_;
  std::vector<Reading> readings_;
};

}  // namespace polytrace::python
