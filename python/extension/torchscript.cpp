#include "torchscript.h"

#include <pybind11/stl.h>

#include "api/warming.h"
#include "engine.h"
#include "polytrace/torchscript.h"
#include "python_call.h"
#include "result.h"
#include "torch_objects.h"
#include "torchscript/check.h"
#include "torchscript/lowering.h"

namespace polytrace::python {
namespace {

using torchscript::Tensors;

// `inputs(height, width)` returns `(args, kwargs)`.
runtime::WatchResult watch_at(Engine& engine, const py::function& inputs, Size size) {
  const py::tuple call = inputs(size.first, size.second);
  return watch_call(engine, call[0], call[1]);
}

std::vector<size_t> outputs_to_export(const runtime::Recipe& recipe, bool is_encoder) {
  std::vector<size_t> all;
  std::vector<size_t> moments;
  const auto outputs = named_outputs(recipe);
  all.reserve(outputs.size());
  for (const auto& [name, index] : outputs) all.push_back(index);
  for (const std::string_view moment : {".mean", ".logvar"}) {
    for (const auto& [name, index] : outputs) {
      if (name.ends_with(moment)) moments.push_back(index);
    }
  }
  return is_encoder && moments.size() == 2 ? moments : all;
}

// Leaves out the methods that have nothing recorded, unless that is all of them.
void export_engines(const std::vector<std::pair<std::string, Engine*>>& engines,
                    const std::string& path) {
  std::vector<torchscript::Method> methods;
  for (const auto& [name, engine] : engines) {
    const auto snapshot = engine->find_snapshot();
    const auto branch_sets =
        engine->function.branch_sets(snapshot ? snapshot->id : runtime::kUnknownState);
    const bool is_last_chance = methods.empty() && engine == engines.back().second;
    if (branch_sets.empty() && !is_last_chance) continue;
    methods.push_back(api::method_of(name, engine->function.name(), branch_sets));
    methods.back().weights = snapshot->slots.tensors();
    methods.back().select = [is_encoder = name == "encode"](const runtime::Recipe& recipe) {
      return outputs_to_export(recipe, is_encoder);
    };
  }
  torchscript::export_file(methods, path);
}

Tensors tensors_from(const py::handle& list) {
  Tensors tensors;
  for (const py::handle item : list) tensors.push_back(tensor_in(item.ptr()));
  return tensors;
}

// `example(height, width)` returns the tensors of a call, and a function from such to its results.
py::tuple check_model(const py::function& example, Engine* engine, const py::function& inputs,
                      const std::vector<Size>& sizes) {
  torchscript::Subject subject;
  subject.example = [&](Size size) {
    const py::tuple made = example(size.first, size.second);
    const auto run = [function = py::object(made[1])](const Tensors& tensors) {
      py::list given;
      for (const at::Tensor& tensor : tensors) given.append(to_python(tensor));
      return tensors_from(function(given));
    };
    return torchscript::Example{tensors_from(made[0]), run};
  };
  if (engine != nullptr) {
    subject.branch_between = [&](Size first, Size second) {
      const runtime::WatchResult origin =
          api::settle([&] { return watch_at(*engine, inputs, first); });
      return api::branch_between(origin, watch_at(*engine, inputs, second));
    };
  }
  subject.fork = [] {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    const int child = py::module_::import("os").attr("fork")().cast<int>();
    if (child == 0) runtime::step_aside();
    return child;
  };
  const CheckReport report = torchscript::check(subject, sizes);
  return py::make_tuple(report.crashes, report.wrong, report.safe_size, py::bytes(report.text));
}

}  // namespace

void bind_torchscript(py::module_& module) {
  module.def("warm", [](Engine& engine, const py::function& inputs, const std::vector<Size>& sizes,
                        bool for_export) {
    const auto holes = api::warm(
        engine.function.name(), sizes, [&](Size size) { return watch_at(engine, inputs, size); },
        for_export);
    py::dict reasons;
    for (const Hole& hole : holes) reasons[py::cast(hole.size)] = hole.reason;
    return reasons;
  });
  module.def("export", &export_engines);
  module.def("check", &check_model);

  // polytrace::load, for the benchmark and the tests. It takes methods that return one tensor.
  py::class_<Loaded>(module, "Loaded")
      .def(py::init([](const std::string& path) { return load(path); }))
      .def("run",
           [](const Loaded& loaded, const std::string& method, const py::list& inputs) {
             return to_python(loaded.run(method, tensors_from(inputs)).toTensor());
           })
      .def("replays", [](const Loaded& loaded) { return loaded.stats().replays; });
}

}  // namespace polytrace::python
