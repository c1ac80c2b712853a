#include "torchscript.h"

#include <ATen/ops/zeros.h>
#include <pybind11/stl.h>

#include <map>

#include "api/warming.h"
#include "arguments.h"
#include "engine.h"
#include "interrupts.h"
#include "polytrace/torchscript.h"
#include "python_call.h"
#include "result.h"
#include "torch_objects.h"
#include "torchscript/check.h"
#include "torchscript/lowering.h"

namespace polytrace::python {
namespace {

using sweeping::Tensors;
using NamedEngines = std::vector<std::pair<std::string, Engine*>>;

// Carries an interrupt past the code that takes any std::exception for the model's own error.
struct Interrupted {
  py::error_already_set error;
};

template <class Work>
auto as_users_code(Work&& work) {
  try {
    if (PyErr_CheckSignals() != 0) throw Interrupted{};
    return work();
  } catch (const py::error_already_set& error) {
    if (is_interrupt(error)) throw Interrupted{error};
    throw;
  }
}

void translate_interrupt(
    std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (Interrupted& interrupted) {
    interrupted.error.restore();
  }
}

py::tuple tuple_of(const Size& size) { return py::cast(size.values); }

py::list tuples_of(const std::vector<Size>& sizes) {
  py::list tuples;
  for (const Size& size : sizes) tuples.append(tuple_of(size));
  return tuples;
}

Tensors tensors_from(const py::handle& list) {
  Tensors tensors;
  for (const py::handle item : list) tensors.push_back(tensor_in(item.ptr()));
  return tensors;
}

// `inputs` is an `_inputs.Inputs`, here and below.
Sizes sizes_of(const py::object& inputs) {
  using Values = std::vector<int64_t>;
  Sizes sizes{Ranges()};
  for (const py::handle given : inputs.attr("axes")) {
    auto [name, values, example] = given.cast<std::tuple<std::string, Values, int64_t>>();
    sizes.ranges.emplace_back(std::move(name), std::move(values)).example = example;
  }
  if (auto listed = inputs.attr("sizes").cast<std::optional<std::vector<Values>>>()) {
    sizes.listed.emplace();
    for (Values& values : *listed) sizes.listed->emplace_back().values = std::move(values);
  }
  return sizes;
}

// A call whose arguments are refused seems to have none, and says why once it is watched.
sweeping::Call call_of(Engine& engine, const py::tuple& made) {
  sweeping::Call call;
  try {
    const Arguments arguments(made, nullptr);
    call = {arguments.signature().inputs.tensors, arguments.signature().key};
  } catch (const trace::Refused&) {
    call = {};
  }
  call.watch = [&engine, made](std::span<const at::Tensor> stand_ins) {
    return as_users_code([&] {
      const py::tuple given =
          stand_ins.empty() ? made : py::tuple(Arguments(made, nullptr).rebuild(stand_ins));
      return watch_call(engine, given[0], given[1]);
    });
  };
  return call;
}

sweeping::Model model_of(Engine& engine, const py::object& inputs) {
  return {engine.function.name(), [&engine, inputs](const Size& size) {
            return as_users_code([&] { return call_of(engine, inputs(*tuple_of(size))); });
          }};
}

sweeping::Run run_of(const py::object& function) {
  if (function.is_none()) return {};
  return [function](const Tensors& tensors) {
    py::list given;
    for (const at::Tensor& tensor : tensors) given.append(to_python(tensor));
    return as_users_code([&] { return tensors_from(function(given)); });
  };
}

// `example(*size)` returns the tensors of a call, and the model and the subject as functions of
// such.
std::function<sweeping::Example(const Size&)> examples_from(const py::function& example) {
  return [&example](const Size& size) {
    const py::tuple made = as_users_code([&] { return example(*tuple_of(size)); });
    return sweeping::Example{tensors_from(made[0]), run_of(made[1]), run_of(made[2])};
  };
}

py::dict fields_of(const CheckReport& report) {
  py::dict fields;
  fields["crashes"] = tuples_of(report.crashes);
  fields["wrong"] = tuples_of(report.wrong);
  fields["safe_size"] = report.safe_size ? py::object(tuple_of(*report.safe_size)) : py::none();
  fields["not_replayed"] = tuples_of(report.not_replayed);
  fields["rejected"] = tuples_of(report.rejected);
  fields["sizes"] = tuples_of(report.sizes);
  fields["text"] = py::bytes(report.text).attr("decode")("utf-8", "replace");
  return fields;
}

py::dict warm_engine(Engine& engine, const py::object& inputs, bool for_one_file) {
  py::dict reasons;
  for (const Hole& hole : sweeping::warm(model_of(engine, inputs), sizes_of(inputs), for_one_file))
    reasons[tuple_of(hole.size)] = py::bytes(hole.reason).attr("decode")("utf-8", "replace");
  return reasons;
}

// `wrapped` are the engines that the subject calls, if it is the wrapped model.
py::dict sweep_model(const py::function& example, const py::object& inputs, Engine& scout,
                     Engine* subject_scout, const std::vector<Engine*>& wrapped) {
  std::optional<sweeping::Model> subject;
  if (subject_scout != nullptr) subject = model_of(*subject_scout, inputs);
  const sweeping::Itinerary itinerary = sweeping::itinerary_for(
      model_of(scout, inputs), subject ? &*subject : nullptr, sizes_of(inputs));
  if (wrapped.empty())
    return fields_of(sweeping::sweep({"The subject", examples_from(example)}, itinerary));
  std::vector<const runtime::Function*> functions;
  functions.reserve(wrapped.size());
  for (const Engine* engine : wrapped) functions.push_back(&engine->function);
  return fields_of(sweeping::sweep(
      sweeping::wrapped_subject(scout.function.name(), examples_from(example), functions),
      itinerary));
}

// A function from `(args, kwargs)` to zeros like the first tensor of the result, as the guards
// recorded so far foresee it, or to None.
py::cpp_function blank_result_of(Engine& engine) {
  const auto snapshot = engine.find_snapshot();
  const auto sets = engine.function.branch_sets(snapshot ? snapshot->id : runtime::kUnknownState);
  const auto branches = sets.empty() ? std::vector<runtime::Branch>() : sets[0]->branches();
  return [branches](const py::tuple& call) -> py::object {
    const std::vector<int64_t> sizes = Arguments(call, nullptr).signature().inputs.sizes();
    for (const runtime::Branch& branch : branches) {
      const runtime::Derivation& known = *branch.derivation;
      const auto first =
          std::ranges::find(known.tape.outputs, ir::Argument::Kind::Value, &ir::Argument::kind);
      if (first == known.tape.outputs.end() || !guards::admits(known.general.guards, sizes))
        continue;
      std::vector<int64_t> shape;
      for (const guards::Expr& size : known.general.shapes[first->value()])
        shape.push_back(std::get<int64_t>(size.evaluate(sizes)));
      const ir::Value& like = known.tape[*first];
      return to_python(at::zeros(shape, at::dtype(like.dtype).device(like.device)));
    }
    return py::none();
  };
}

void bind_sweeps(py::module_& module) {
  py::register_local_exception_translator(&translate_interrupt);
  module.def("warm", &warm_engine);
  module.def("sweep", &sweep_model);
  module.def("blank_result_of", &blank_result_of);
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
std::vector<torchscript::Method> methods_of(const NamedEngines& engines) {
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
  return methods;
}

// Without a scout the model is TorchScript already.
py::dict check_model(const py::function& example, const py::object& inputs, Engine* scout) {
  torchscript::Checked checked{examples_from(example)};
  checked.fork = [] {
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    const int child = py::module_::import("os").attr("fork")().cast<int>();
    if (child == 0) runtime::step_aside();
    return child;
  };
  const Sizes sizes = sizes_of(inputs);
  if (scout == nullptr) {
    const std::vector<Size> listed = sizes.listed.value_or(std::vector<Size>());
    return fields_of(torchscript::check(checked, sweeping::Itinerary::of(listed, sizes.ranges)));
  }
  const sweeping::Model model = model_of(*scout, inputs);
  checked.branch_between = [&](const Size& first, const Size& second) {
    return sweeping::branch_between(model, first, second);
  };
  return fields_of(torchscript::check(checked, sweeping::itinerary_for(model, nullptr, sizes)));
}

py::object result_to_python(const c10::IValue& result) {
  if (result.isTensor()) return to_python(result);
  if (!result.isTuple()) throw py::type_error("the file returns neither a tensor nor a tuple");
  py::list items;
  for (const c10::IValue& item : result.toTupleRef().elements())
    items.append(result_to_python(item));
  return py::tuple(items);
}

void bind_loaded(py::module_& module) {
  py::class_<Loaded>(module, "Loaded")
      .def(py::init([](const std::string& path, const std::optional<std::string>& device,
                       bool exact, bool fast_cuda) {
             return load(path, {.exact = exact, .fast_cuda = fast_cuda},
                         device ? std::optional<c10::Device>(*device) : std::nullopt);
           }),
           py::arg("path"), py::arg("device") = py::none(), py::arg("exact") = false,
           py::arg("fast_cuda") = false)
      .def("run",
           [](const Loaded& loaded, const std::string& method, const py::list& inputs) {
             const Tensors tensors = tensors_from(inputs);
             std::optional<py::gil_scoped_release> unlocked(std::in_place);
             const c10::IValue result = loaded.run(method, tensors);
             unlocked.reset();
             return result_to_python(result);
           })
      .def("parameters",
           [](const Loaded& loaded) {
             std::map<std::string, std::vector<std::string>> names;
             for (const torch::jit::Method& method : loaded.module().get_methods()) {
               if (method.name().starts_with('_')) continue;
               auto& own = names[method.name()];
               for (const auto& formal :
                    std::span(method.function().getSchema().arguments()).subspan(1))
                 own.push_back(formal.name());
             }
             return names;
           })
      .def("counts",
           [](const Loaded& loaded) {
             const Stats stats = loaded.stats();
             return std::map<std::string, int64_t>{
                 {"replays", stats.replays},       {"confirmations", stats.confirmations},
                 {"recordings", stats.recordings}, {"fallbacks", stats.fallbacks},
                 {"graphs", stats.graphs},         {"disk_hits", stats.disk_hits}};
           })
      .def("explain", [](const Loaded& loaded, bool plans, bool full) {
        return loaded.explain({.plans = plans, .full = full});
      });
}

}  // namespace

void bind_torchscript(py::module_& module) {
  bind_sweeps(module);
  bind_loaded(module);
  module.def("export", [](const NamedEngines& engines, const std::string& path) {
    torchscript::export_file(methods_of(engines), path);
  });
  module.def("module_of", [](const NamedEngines& engines) {
    return torchscript::module_of(methods_of(engines)).toModule();
  });
  module.def("check", &check_model);
}

}  // namespace polytrace::python
