#include "weights.h"

#include <pybind11/stl.h>

#include <filesystem>

#include "checkpoint/load.h"
#include "checkpoint/names.h"
#include "torch_objects.h"

namespace polytrace::python {
namespace {

using Cuts = std::vector<std::array<int64_t, 3>>;

std::vector<std::string> fill_tensors(
    const std::vector<std::tuple<std::string, py::object, Cuts, bool>>& tensors,
    const py::bytes& path) {
  std::vector<checkpoint::Target> targets;
  for (const auto& [name, tensor, cuts, wants_digest] : tensors) {
    targets.push_back({name, tensor_in(tensor.ptr()), {}, wants_digest});
    for (const auto& [axis, index, count] : cuts)
      targets.back().cuts.push_back({axis, index, count});
  }
  try {
    const std::string file = path;
    const py::gil_scoped_release released;
    return checkpoint::load(targets, file);
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().empty()
                                                      ? PyBytes_AS_STRING(path.ptr())
                                                      : error.path1().c_str());
    throw py::error_already_set();
  }
}

py::list match_names(const std::vector<std::string>& model_names,
                     const std::vector<std::string>& names) {
  const checkpoint::NameIndex index(model_names);
  py::list matches;
  for (const std::string& name : names) {
    if (const auto match = index.find(name)) {
      matches.append(
          py::make_tuple(model_names[match->index], match->flax_order, match->projection_rank));
    } else {
      matches.append(py::none());
    }
  }
  return matches;
}

}  // namespace

void bind_weights(py::module_& module) {
  module.def("load_weights", &fill_tensors);
  module.def("digest_of",
             [](const py::object& whole) { return checkpoint::digest_of(tensor_in(whole.ptr())); });
  module.def("match_names", &match_names);
}

}  // namespace polytrace::python
