#include "regions.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "bytecode.h"
#include "engine.h"
#include "python_call.h"
#include "torch_objects.h"

namespace polytrace::python {

struct Regions::Suspension::Scope {
  static inline thread_local Scope* current = nullptr;

  Regions& regions;
  PyObject* within;
  runtime::Regions outcome = runtime::Regions::None;
};

namespace {

constexpr size_t kOperationsWorthAReplay = 4;
constexpr int64_t kElementsWorthAReplay = int64_t{1} << 15;
// Even finding that a region is still refused costs a small layer a fifth of its time.
constexpr int kFallbacksBeforeRest = 4;
constexpr int kCallsAtRest = 31;
constexpr int kMostIdleCalls = 64;
constexpr int kCallsBetweenSearches = 32;
constexpr size_t kMostNamesShown = 3;

vectorcallfunc plain_function_call = nullptr;

PyObject* name_object(const char* name) {
  return checked(PyUnicode_InternFromString(name)).release().ptr();
}

// Null unless the module has such a table.
PyObject* table_of(PyObject* module, PyObject* name) {
  const py::object attributes = instance_dict(module);
  PyObject* const table = attributes ? PyDict_GetItem(attributes.ptr(), name) : nullptr;
  return table != nullptr && PyDict_Check(table) && PyDict_GET_SIZE(table) != 0 ? table : nullptr;
}

PyObject* children_of(PyObject* module) {
  static PyObject* const name = name_object("_modules");
  return table_of(module, name);
}

bool has_parameters(PyObject* module) {
  static PyObject* const name = name_object("_parameters");
  return table_of(module, name) != nullptr;
}

// The ranks of a sharded model must all run the same kernels.
bool needs_whole_calls(PyObject* module) {
  static PyObject* const name = name_object("_needs_whole_calls");
  return _PyType_Lookup(Py_TYPE(module), name) != nullptr;
}

PyObject* forward_of(PyObject* module) {
  static PyObject* const name = name_object("forward");
  PyObject* const found = _PyType_Lookup(Py_TYPE(module), name);
  return found != nullptr && PyFunction_Check(found) ? found : nullptr;
}

// As `torch.compile` does, while what it has compiled runs.
bool are_frames_intercepted() {
  return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()) != _PyEval_EvalFrameDefault;
}

int64_t elements_in(std::span<PyObject* const> arguments) {
  int64_t count = 0;
  for (PyObject* argument : arguments) {
    if (is_bare_tensor(argument)) count += tensor_in(argument).numel();
  }
  return count;
}

std::vector<std::string> parameters_of(PyCodeObject* code) {
  const py::tuple names = checked(PyCode_GetVarnames(code));
  std::vector<std::string> parameters;
  for (int i = 1; i < code->co_argcount; ++i) parameters.emplace_back(text_of(names[i].ptr()));
  return parameters;
}

std::string listed(const std::vector<std::string>& names) {
  const size_t shown = std::min(names.size(), kMostNamesShown);
  return c10::Join(", ", std::span(names).first(shown)) +
         (shown < names.size() ? c10::str(" (+", names.size() - shown, ")") : "");
}

}  // namespace

Regions::Suspension::Suspension() : outer_(std::exchange(Scope::current, nullptr)) {}
Regions::Suspension::~Suspension() { Scope::current = outer_; }

// It stays on a function for good, and passes on every call but a region's.
PyObject* Regions::on_call(PyObject* function, PyObject* const* arguments, size_t count,
                           PyObject* names) {
  const auto pass_on = [&] { return plain_function_call(function, arguments, count, names); };
  Suspension::Scope* const scope = Suspension::Scope::current;
  const Py_ssize_t positional = PyVectorcall_NARGS(count);
  if (scope == nullptr || positional == 0 || arguments[0] == scope->within) return pass_on();
  const auto member = scope->regions.members_.find(arguments[0]);
  if (member == scope->regions.members_.end()) return pass_on();
  const std::shared_ptr<Region> region = member->second;
  const Py_ssize_t named = names == nullptr ? 0 : PyTuple_GET_SIZE(names);
  const int64_t size = elements_in({arguments, static_cast<size_t>(positional + named)});
  if (region->forward.ptr() != function || size <= 2 * region->too_small_at ||
      are_frames_intercepted())
    return pass_on();

  if (region->rest > 0) {
    --region->rest;
    const py::object engine = region->engine;
    const runtime::Report::Stopwatch stopwatch(engine.cast<Engine&>().function.report());
    return pass_on();
  }

  py::object result;
  without_throwing([&] {
    const auto [args, kwargs] = unpack_call(arguments, count, names, /*skipped=*/1);
    try {
      result = scope->regions.enter(*region, args, kwargs, size);
    } catch (const VerificationError& error) {
      py::set_error(verification_error, error.what());
    }
  });
  return result.release().ptr();
}

py::object Regions::enter(Region& region, const py::tuple& args, const py::dict& kwargs,
                          int64_t size) {
  if (!region.engine) {
    auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(region.forward.ptr()));
    region.engine = py::cast(std::make_unique<Engine>(
        checked(PyMethod_New(region.forward.ptr(), region.module.ptr())),
        class_name(region.module.ptr()) + ".forward", format_line(code, code->co_firstlineno),
        parameters_of(code), whole_));
  }
  const py::object engine = region.engine;
  Suspension::Scope& scope = *Suspension::Scope::current;
  RegionCall made = call_region(engine.cast<Engine&>(), *this, args, kwargs);
  region.fallbacks = made.service == runtime::Service::Fallback
                         ? std::min(region.fallbacks + 1, kFallbacksBeforeRest)
                         : 0;
  if (region.fallbacks == kFallbacksBeforeRest) region.rest = kCallsAtRest;
  if (made.is_too_small) {
    region.too_small_at = size;
    engine.cast<Engine&>().release(/*all=*/true);
  } else if (made.service == runtime::Service::Plan) {
    scope.outcome = runtime::Regions::Served;
  } else if (made.service == runtime::Service::Watch) {
    scope.outcome = std::max(scope.outcome, runtime::Regions::Learning);
  }
  return std::move(made.result);
}

runtime::Regions Regions::run(PyObject* within, c10::function_ref<void()> code) {
  if (within == nullptr && members_.empty()) find_members();
  idle_calls_ = 0;
  const Suspension outer;
  Suspension::Scope scope{*this, within};
  Suspension::Scope::current = &scope;
  code();
  if (within != nullptr) outer.outer_->outcome = std::max(outer.outer_->outcome, scope.outcome);
  return scope.outcome;
}

bool Regions::has_any(PyObject* within) const {
  if (within != nullptr) return children_of(within) != nullptr;
  return includes_module_ || children_of(module_.ptr()) != nullptr;
}

// Beside a hook the checks cost little, and a layer's may be all that offloading leaves to replay.
bool Regions::is_worthwhile(PyObject* module, const trace::Tape& tape) {
  static PyObject* const hooks = name_object("_forward_pre_hooks");
  const auto is_large = [](const ir::Value& value) {
    return value.element_count() >= kElementsWorthAReplay;
  };
  return tape.nodes.size() >= kOperationsWorthAReplay ||
         std::ranges::any_of(tape.values, is_large) || table_of(module, hooks) != nullptr ||
         PyDict_GetItemString(instance_dict(module).ptr(), "forward") != nullptr;
}

void Regions::tidy() {
  if (members_.empty()) return;
  if (++idle_calls_ > kMostIdleCalls) return release(/*all=*/true);
  // A module that has left its parent has lost a reference. One that is only added can wait.
  if (++calls_since_search_ >= kCallsBetweenSearches ||
      digest_of_references() != references_at_search_) {
    find_members();
  }
}

uint64_t Regions::digest_of_references() const {
  uint64_t digest = 0;
  for (const auto& [module, region] : members_)
    digest += reinterpret_cast<uintptr_t>(module) * static_cast<uint64_t>(Py_REFCNT(module));
  return digest;
}

void Regions::find_members() {
  ++searches_;
  if (!add_members(module_.ptr())) ++searches_;
  // Freeing one may run any code.
  std::vector<std::shared_ptr<Region>> gone;
  std::erase_if(members_, [&](const auto& member) {
    if (member.second->seen != searches_) gone.push_back(member.second);
    return member.second->seen != searches_;
  });
  calls_since_search_ = 0;
  references_at_search_ = digest_of_references();
}

bool Regions::add_members(PyObject* module) {
  if (needs_whole_calls(module)) return false;
  std::shared_ptr<Region>& region = members_[module];
  if (region && region->seen == searches_) return true;
  PyObject* const children = children_of(module);
  const bool may_be_one =
      module == module_.ptr() ? includes_module_ : children != nullptr || has_parameters(module);
  PyObject* const forward = may_be_one ? forward_of(module) : nullptr;
  std::shared_ptr<Region> outdated;
  if (!region || region->forward.ptr() != forward)
    outdated = std::exchange(region, std::make_shared<Region>(borrow(module), borrow(forward)));
  region->seen = searches_;
  if (forward != nullptr) {
    vectorcallfunc& call = reinterpret_cast<PyFunctionObject*>(forward)->vectorcall;
    if (plain_function_call == nullptr) plain_function_call = call;
    if (call == plain_function_call) call = on_call;
  }
  PyObject* child = nullptr;
  for (Py_ssize_t position = 0;
       children != nullptr && PyDict_Next(children, &position, nullptr, &child) != 0;) {
    if (child != Py_None && !add_members(child)) return false;
  }
  return true;
}

void Regions::release(bool all) {
  const auto members = all ? std::exchange(members_, {}) : members_;
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): any order will do
  for (const auto& [module, region] : members) {
    if (region->engine) region->engine.cast<Engine&>().release(all);
  }
}

std::vector<uint64_t> Regions::graph_hashes() const {
  std::vector<uint64_t> hashes;
  for (const auto& [module, region] : members_) {
    if (region->engine)
      std::ranges::copy(region->engine.cast<Engine&>().function.graph_hashes(),
                        std::back_inserter(hashes));
  }
  return hashes;
}

std::string Regions::explain(bool plans) const {
  if (members_.empty()) return "";
  std::map<std::string, std::vector<std::string>> names_by_fate;
  std::string details;
  std::set<std::vector<uint64_t>> detailed;
  for (const py::handle named : module_.attr("named_modules")()) {
    const auto [name, module] = named.cast<std::pair<std::string, py::object>>();
    const auto member = members_.find(module.ptr());
    if (member == members_.end() || !member->second->engine) continue;
    const py::object engine = member->second->engine;
    runtime::Function& function = engine.cast<Engine&>().function;
    const auto refusal = function.report().latest_refusal();
    names_by_fate[refusal ? "eager because " + refusal->text() : "replayed"].push_back(
        name.empty() ? "forward" : name);
    if (plans && !refusal && detailed.insert(function.graph_hashes()).second)
      details +=
          "  region " + name + ", a " + function.name() + "\n" + function.explain_graphs(plans);
  }
  if (names_by_fate.empty()) return "";
  std::string text = "  regions:\n";
  for (const auto& [fate, names] : names_by_fate)
    text += "    " + listed(names) + ": " + fate + "\n";
  return text + details;
}

int Regions::traverse(visitproc visit, void* arg) const {
  Py_VISIT(module_.ptr());
  for (const auto& [module, region] : members_) {
    for (const py::object* held : {&region->module, &region->forward, &region->engine})
      Py_VISIT(held->ptr());
  }
  return 0;
}

}  // namespace polytrace::python
