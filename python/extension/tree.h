// Nested Python values, taken apart so that they can be compared and built again.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/flat_hash_map.h>

#include <span>
#include <string>
#include <vector>

#include "objects.h"
#include "snapshot.h"
#include "trace/tape.h"

namespace polytrace::python {

// Holds no references: whoever made it keeps `object` alive.
struct Tree {
  enum class Kind : uint8_t {
    Constant,     // `object` itself
    Leaf,         // a tensor, or in a result a number too, numbered `index`
    Repeat,       // the container numbered `index`, met before
    Tuple,        // from here on, `object` is the class
    Mutable,      // a list, set, dict, cell or plain object, numbered `index`
    Function,     // numbered `index`; its items are its code, globals, defaults and closure
    Constructed,  // made by calling the class on its items: a method, a slice or a partial
  };

  Kind kind = Kind::Constant;
  PyObject* object = nullptr;
  uint32_t index = 0;
  std::vector<Tree> items;
  std::vector<Tree> attributes;  // names and values alternate
};

// The containers of a call's arguments, in the order of their numbers.
using Containers = std::vector<py::object>;

py::object build(const Tree& tree, std::span<const py::object> leaves, Containers& containers);
// Gives an existing container the contents that a Mutable tree describes.
void refill(PyObject* container, const Tree& tree, std::span<const py::object> leaves,
            Containers& containers);

// The recursion that arguments and results share. Throws trace::Refused.
class TreeReader {
 public:
  virtual ~TreeReader() = default;

 protected:
  TreeReader(const Snapshot* snapshot, trace::Reason reason)
      : snapshot_(snapshot), reason_(reason) {}

  Tree read(PyObject* object);
  void read_contents(const Contents& contents, Tree& tree);
  // Gives the next number to a container.
  uint32_t enroll(PyObject* container);
  [[noreturn]] void refuse(const std::string& detail) const;

  // Returns a tree for what the subclass treats in a way of its own.
  virtual std::optional<Tree> read_leaf(PyObject* object) = 0;
  // An immutable value, or with `by_identity` an object that the snapshot must guard.
  virtual Tree read_constant(PyObject* object, bool by_identity) = 0;
  // Called on entering a container, with its tree as yet empty, and again with `closing`.
  virtual void note(const Tree& tree, bool closing) = 0;
  virtual void note_contents(const Tree& /*tree*/, Contents&& /*contents*/) {}

  const Snapshot* snapshot_;
  Containers containers_;

 private:
  Tree read_container(PyObject* object);

  trace::Reason reason_;
  ska::flat_hash_map<PyObject*, uint32_t> number_of_;
  size_t count_ = 0;
  int depth_ = 0;
};

}  // namespace polytrace::python
