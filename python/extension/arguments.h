// A call's arguments: its tensors and generators, and a key for all the rest.
#pragma once

#include <string>
#include <vector>

#include "runtime/call.h"
#include "tree.h"

namespace polytrace::python {

class Arguments final : private TreeReader {
 public:
  // `call` is the tuple `(args, kwargs)`. Objects that `snapshot` guards count by their identity.
  Arguments(py::object call, const Snapshot* snapshot);

  const runtime::Signature& signature() const { return signature_; }
  std::vector<at::Tensor>& weights() { return signature_.inputs.weights; }
  const Containers& containers() const { return containers_; }

  // Has the snapshot guard and keep alive whatever the key names by its address. Returns whether
  // that changed the snapshot, after which the arguments must be read again.
  bool root_in(Snapshot& snapshot) const;
  // Refuses arguments that the snapshot has come to hold, and attributes left on a tensor.
  void check_apart_from(const Snapshot& snapshot) const;
  // The numbers of the containers whose contents are no longer the ones that were read.
  std::vector<uint32_t> changed_containers() const;

  // The call as it was when it was read, with other tensors.
  py::object rebuild(std::span<const at::Tensor> tensors) const;
  // "sample", "added_cond_kwargs.text_embeds", "residuals[0]"
  std::vector<std::string> input_names(const std::vector<std::string>& parameters) const;

 private:
  std::optional<Tree> read_leaf(PyObject* object) override;
  Tree read_constant(PyObject* object, bool by_identity) override;
  void note(const Tree& tree, bool closing) override;
  void note_contents(const Tree& tree, Contents&& contents) override;
  void name_inputs(const Tree& tree, const std::string& path,
                   std::vector<std::string>& names) const;

  py::object call_;
  Tree tree_;
  runtime::Signature signature_;
  std::string numbers_;              // the values of numbers, which end the key
  std::string outline_;              // the containers and flags, which name the family
  std::vector<py::object> tensors_;  // the same order as in the signature
  std::vector<py::object> roots_;
  std::vector<py::object> addressed_;
  std::vector<std::pair<Tree::Kind, Contents>> contents_;  // one for each container
  std::vector<Contents> other_contents_;                   // keeps the tree's constants alive
};

}  // namespace polytrace::python
