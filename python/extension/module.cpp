// The bindings of polytrace._C.
#include <pybind11/stl.h>

#include "bytecode.h"
#include "dict_assignment.h"
#include "engine.h"
#include "interrupts.h"
#include "policy.h"
#include "torchscript.h"
#include "weights.h"

namespace polytrace::python {
namespace {

// Null while the object is being constructed.
Engine* engine_in(PyObject* self) {
  const auto value = reinterpret_cast<py::detail::instance*>(self)->get_value_and_holder();
  return value.holder_constructed() ? value.value_ptr<Engine>() : nullptr;
}

// A snapshot refers to the model that holds the engine, so the collector has to see through it.
void support_collection(PyHeapTypeObject* heap_type) {
  PyTypeObject& type = heap_type->ht_type;
  type.tp_flags |= Py_TPFLAGS_HAVE_GC;
  type.tp_traverse = [](PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    const Engine* engine = engine_in(self);
    return engine == nullptr ? 0 : engine->traverse(visit, arg);
  };
  type.tp_clear = [](PyObject* self) {
    if (Engine* engine = engine_in(self)) engine->clear();
    return 0;
  };
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  policy::load();
  find_main_thread();
  py::register_local_exception<FallbackError>(module, "FallbackError", PyExc_RuntimeError);
  verification_error = py::register_local_exception<VerificationError>(module, "VerificationError",
                                                                       PyExc_RuntimeError);
  module.def("first_line_of", [](const py::handle& code) {
    if (!PyCode_Check(code.ptr())) return std::string();
    auto* const own = reinterpret_cast<PyCodeObject*>(code.ptr());
    return format_line(own, own->co_firstlineno);
  });
  module.def("is_disabled", &runtime::is_disabled);
  module.def("report_assignments_of", &report_assignments_of);
  module.def("set_class_of", &set_class_of);

  py::class_<Engine>(module, "Engine", py::custom_type_setup(support_collection))
      .def(py::init([](py::object target, std::string name, std::string source,
                       std::vector<std::string> parameters, bool confirm, bool strict, bool verify,
                       bool exact, std::optional<std::string> cache_dir, bool fast_cuda,
                       const std::string& precision) {
             return std::make_unique<Engine>(std::move(target), std::move(name), std::move(source),
                                             std::move(parameters),
                                             Options{confirm,
                                                     strict,
                                                     verify,
                                                     exact,
                                                     std::move(cache_dir),
                                                     {},
                                                     fast_cuda,
                                                     precision == "fp8"    ? Precision::Fp8
                                                     : precision == "int8" ? Precision::Int8
                                                                           : Precision::Full});
           }),
           py::arg("target"), py::arg("name"), py::arg("source"), py::arg("parameters"),
           py::arg("confirm"), py::arg("strict"), py::arg("verify"), py::arg("exact"),
           py::arg("cache_dir"), py::arg("fast_cuda"), py::arg("precision"))
      .def("add_regions",
           [](Engine& engine, py::object module, bool includes_module) {
             engine.regions =
                 std::make_shared<Regions>(std::move(module), includes_module, engine.function);
           })
      .def("call", &Engine::call)
      .def("release", &Engine::release, py::arg("all"))
      .def("state_holds", [](Engine& engine) { return engine.find_snapshot() != nullptr; })
      .def("counts",
           [](const Engine& engine) {
             const Stats stats = engine.function.stats();
             return std::tuple(stats.replays, stats.confirmations, stats.recordings,
                               stats.fallbacks, engine.function.report().partial(),
                               stats.disk_hits);
           })
      .def("graphs",
           [](const Engine& engine) {
             std::vector<uint64_t> hashes = engine.function.graph_hashes();
             if (engine.regions)
               std::ranges::copy(engine.regions->graph_hashes(), std::back_inserter(hashes));
             return hashes;
           })
      .def("explain", [](Engine& engine, bool plans, bool full) {
        return engine.function.explain(plans, full) +
               (engine.regions && (plans || full) ? engine.regions->explain(plans) : "");
      });
  bind_torchscript(module);
  bind_weights(module);
}

}  // namespace polytrace::python
