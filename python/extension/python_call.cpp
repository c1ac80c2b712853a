#include "python_call.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "api/warming.h"
#include "arguments.h"
#include "bytecode.h"
#include "detours.h"
#include "function_modes.h"
#include "interrupts.h"
#include "result.h"
#include "size_disguise.h"
#include "torch_objects.h"
#include "torchscript/lowering.h"
#include "watch.h"

namespace polytrace::python {
namespace {

using trace::Reason;
using trace::Refused;

py::object invoke(const py::object& target, const py::object& call) {
  return checked(PyObject_Call(target.ptr(), PyTuple_GET_ITEM(call.ptr(), 0),
                               PyTuple_GET_ITEM(call.ptr(), 1)));
}

// Where the model's own code was when it raised.
std::string line_of(const py::error_already_set& error) {
  std::string line;
  for (py::object at = error.trace(); at && !at.is_none(); at = at.attr("tb_next")) {
    const py::object frame = at.attr("tb_frame");
    const py::object module = frame.attr("f_globals").attr("get")("__name__");
    if (policy::is_library(module.ptr())) continue;
    line = format_line(reinterpret_cast<PyCodeObject*>(frame.attr("f_code").ptr()),
                       at.attr("tb_lineno").cast<int>());
  }
  return line;
}

class PythonCall final : public runtime::Call {
 public:
  // `regions` are those among which the engine is one, if it is.
  PythonCall(Engine& engine, py::object call, Regions* regions = nullptr)
      : engine_(engine),
        call_(std::move(call)),
        regions_(regions != nullptr ? regions : engine.regions.get()) {}

  py::object result;
  bool is_too_small = false;

  const ir::Inputs& inputs() const { return arguments_->signature().inputs; }

  // Whatever `work` made of an interrupt, that is what the caller gets.
  template <class Work>
  auto unless_interrupted(Work&& work) {
    try {
      auto outcome = work();
      findings_.interrupt.rethrow();
      return outcome;
    } catch (...) {
      findings_.interrupt.rethrow();
      throw;
    }
  }

  void check_interrupt() override {
    if (!on_main_thread()) return;
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() < 0) findings_.interrupt.keep(py::error_already_set());
    findings_.interrupt.rethrow();
  }

  std::string locate() override {
    const py::gil_scoped_acquire gil;
    return is_in_watched_run_ ? findings_.places.emplace_back(current_place()).line : model_line();
  }

  bool may_hold(const at::Tensor& tensor) override {
    const py::gil_scoped_acquire gil;
    return snapshot_->holds_memory_of(tensor);
  }

  bool may_hold(const at::Generator& generator) override {
    const py::gil_scoped_acquire gil;
    return snapshot_->holds(generator);
  }

  bool is_exposed(const at::Tensor& tensor) override {
    const py::gil_scoped_acquire gil;
    return snapshot_->has_array_over(tensor) ||
           (!tensor.storage().resizable() && !snapshot_->holds_memory_of(tensor));
  }

  int32_t slot_of(const at::Tensor& tensor) override {
    const py::gil_scoped_acquire gil;
    return snapshot_->slots.slot_of(tensor);
  }

  void pin(const at::Tensor& tensor) override {
    const py::gil_scoped_acquire gil;
    snapshot_->slots.pin(memory_of(tensor), snapshot_->checks);
  }

  c10::SymNode symbol_behind(const at::Tensor& wrapped_number) override {
    const py::gil_scoped_acquire gil;
    const py::object held = py::getattr(to_python(wrapped_number), "_wrapped_number", py::none());
    return held.is_none() ? c10::SymNode() : node_in(held.ptr());
  }

  c10::SymNode unwrap(c10::SymNode node) override { return without_python_layer(std::move(node)); }

  const runtime::Signature& identify() override {
    snapshot_ = engine_.find_snapshot(&change_);
    try {
      return read_arguments().signature();
    } catch (Refused& refused) {
      if (const std::string line = calling_line(); !line.empty())
        refused.refusal.trail = "called at " + line;
      throw;
    }
  }

  const runtime::Signature& prepare_to_watch() override {
    if (!Watch::is_possible()) throw Refused(Reason::ForeignMode, "a debugger is making the call");
    is_watching_ = true;
    if (snapshot_) {
      snapshot_->catch_up_with_memos();
    } else {
      snapshot_ = engine_.take_snapshot();
    }
    while (read_arguments().root_in(*snapshot_)) {
    }
    moves_at_start_ = snapshot_->slots.moves();
    default_device_ = default_device();
    return arguments_->signature();
  }

  std::vector<std::string> input_names() override {
    return arguments_->input_names(engine_.parameters);
  }

  bool edited_since_refusal() override { return !snapshot_ && engine_.edited_since_refusal(); }

  std::string describe_state_change() override {
    return change_.empty() ? Call::describe_state_change() : change_ + " changed";
  }

  void run() override {
    const Regions::Suspension eager;
    result = invoke(engine_.target, call_);
  }

  bool has_regions() const override {
    return regions_ != nullptr && regions_->has_any(engine_.region);
  }

  runtime::Regions run_with_regions() override {
    // Offloading frees weights as it goes.
    arguments_.reset();
    const auto outcome =
        regions_->run(engine_.region, [&] { result = invoke(engine_.target, call_); });
    engine_.discount_changes();
    return outcome;
  }

  bool is_worth_replaying(const trace::Tape& tape) override {
    is_too_small = engine_.region != nullptr && !Regions::is_worthwhile(engine_.region, tape);
    return !is_too_small;
  }

  void run_watched(std::span<const at::Tensor> /*stand_ins*/) override {
    // The model may free them, or swap them, which needs a tensor that no one else holds.
    arguments_->weights().clear();
    is_in_watched_run_ = true;
    const auto leave = c10::make_scope_exit([&] { is_in_watched_run_ = false; });
    try {
      const Detours detours(*snapshot_, notes_, Detours::Pass::Watched);
      const Watch watch(*snapshot_, findings_);
      findings_.interrupt.rethrow();
      run();
    } catch (const py::error_already_set& error) {
      // The handler was taken for a part of the model.
      if (is_interrupt(error)) snapshot_->abandon();
      throw;
    }
  }

  void check_purity(const std::optional<trace::Refusal>& found) override {
    std::optional<trace::Refusal> refusal = found ? found : findings_.refusal;
    if (notes_.has_memo_of_temporary)
      refusal = {Reason::UnguardableState, "a memo that is keyed by a tensor or a generator", {}};
    if (const auto label = change_in_call()) {
      if (!refusal)
        refusal = {Reason::ChangesState, label->text(), snapshot_->line_changing(*label)};
      refusal->is_setup =
          refusal->reason == Reason::ChangesState && snapshot_->checks.has_been_filled_in();
      engine_.give_up(snapshot_);
    }
    if (refusal) throw Refused(with_trail(*refusal));
    arguments_->weights() = snapshot_->slots.tensors();
    if (default_device() != default_device_)
      throw Refused(Reason::ChangesState, "the default device");
    snapshot_->catch_up_with_memos();
    if (snapshot_->refusal()) throw Refused(with_trail(*snapshot_->refusal()));
    arguments_->check_apart_from(*snapshot_);
  }

  runtime::Outcome outcome(bool to_keep) override {
    return take_apart(result.ptr(), *arguments_, *snapshot_, to_keep ? snapshot_.get() : nullptr);
  }

  std::optional<uint64_t> code_entered() override {
    return notes_.filled_memo ? std::nullopt : std::optional(findings_.code_hash);
  }

  runtime::Outcome run_without_data(std::span<const at::Tensor> stand_ins) override {
    return unless_interrupted([&] {
      const SignalRelay relay(findings_.interrupt);
      findings_.interrupt.rethrow();
      return repeat(stand_ins, relay);
    });
  }

  void keep_state() override { engine_.keep(snapshot_); }

  void deliver(const runtime::Recipe& recipe, std::vector<c10::IValue> outputs) override {
    result = put_together(recipe, outputs, *arguments_);
  }

  Detach detach() const override {
    return [](c10::function_ref<void()> work) {
      without_function_modes([&] {
        const Regions::Suspension eager;
        std::optional<py::gil_scoped_release> unlocked;
        if (PyGILState_Check() != 0) unlocked.emplace();
        work();
      });
    };
  }

  void note_error(const std::exception& error) override {
    const auto* python_error = dynamic_cast<const py::error_already_set*>(&error);
    if (python_error != nullptr && is_interrupt(*python_error))
      findings_.interrupt.keep(*python_error);
    if (findings_.interrupt && is_watching_ && snapshot_) snapshot_->abandon();
    findings_.interrupt.rethrow();
  }

 private:
  trace::Refusal with_trail(trace::Refusal refusal) const {
    // The line to mend is the caller's.
    if (refusal.reason == Reason::NeedsGradients) {
      refusal.source = calling_line();
      return refusal;
    }
    PyObject* module = engine_.region;
    const auto place = std::ranges::find(findings_.places, refusal.source, &Place::line);
    if (place != findings_.places.end()) {
      refusal.trail = place->callers;
      if (place->module) module = place->module.ptr();
    }
    const std::string submodule =
        describe_submodule(regions_ != nullptr ? regions_->module() : nullptr, module);
    if (!submodule.empty()) refusal.trail += (refusal.trail.empty() ? "in " : ", in ") + submodule;
    return refusal;
  }

  runtime::Outcome repeat(std::span<const at::Tensor> stand_ins, const SignalRelay& relay) {
    const py::object call = arguments_->rebuild(stand_ins);
    const Arguments arguments(call, snapshot_.get());
    std::optional<trace::Refusal> failure;
    py::object repeated;
    const Regions::Suspension eager;
    std::optional<Detours> detours(std::in_place, *snapshot_, notes_, Detours::Pass::WithoutData);
    std::optional<SizeDisguise> disguise(std::in_place, stand_ins, failure, findings_.interrupt);
    std::optional<py::error_already_set> raised;
    try {
      repeated = invoke(engine_.target, call);
    } catch (const py::error_already_set& error) {
      raised = error;
    }
    const py::object latest_size = disguise->latest_size();
    disguise.reset();
    if (detours->missed_again())
      failure = {Reason::NotRepeatable, "a memoized function runs again", {}};
    detours.reset();
    if (raised) {
      const py::error_already_set& error = *raised;
      if (!error.matches(PyExc_Exception)) findings_.interrupt.keep(error);
      const std::string_view message = error.what();
      failure = {Reason::NotRepeatable, std::string(message.substr(0, message.find('\n'))),
                 line_of(error)};
      SizeDisguise::want_plain(latest_size, failure->source);
    }
    handler_ran_ = handler_ran_ || relay.ran_a_handler();
    std::optional<Label> change;
    try {
      change = change_in_call();
    } catch (const py::error_already_set&) {
      snapshot_->checks.restore(/*handler_ran=*/true);
      throw;
    }
    // A size may have been stored, for one: as a plain number it was no change.
    if (change) {
      failure = {Reason::ChangesState, change->text(), snapshot_->line_changing(*change)};
      snapshot_->checks.restore(handler_ran_);
      snapshot_->slots.restore(inputs().weights);
      failure->is_setup = snapshot_->checks.has_been_filled_in();
    }
    if (failure) throw Refused(*failure);
    return take_apart(repeated.ptr(), arguments, *snapshot_, nullptr);
  }

  // A call may find its weights anywhere, but must leave them where they are.
  std::optional<Label> change_in_call() {
    if (const auto label = snapshot_->first_change()) return label;
    if (snapshot_->slots.moves() == moves_at_start_) return std::nullopt;
    return snapshot_->slots.latest_move();
  }

  const Arguments& read_arguments() {
    arguments_ = std::make_unique<Arguments>(call_, snapshot_.get());
    return *arguments_;
  }

  Engine& engine_;
  py::object call_;
  Regions* const regions_;
  std::shared_ptr<Snapshot> snapshot_;
  std::unique_ptr<Arguments> arguments_;
  std::string change_;
  Findings findings_;
  Detours::Notes notes_;
  uint64_t moves_at_start_ = 0;
  std::string default_device_;
  bool is_watching_ = false;
  bool is_in_watched_run_ = false;
  bool handler_ran_ = false;  // in any pass without data
};

// The real call is made out of the tracer's sight, and the guarded dispatch is traced in its place.
py::object call_under_tracer(Engine& engine, const py::object& arguments) {
  if (py::module_::import("torch.onnx").attr("is_in_onnx_export")().cast<bool>()) {
    return invoke(engine.target, arguments);
  }
  std::unique_ptr<PythonCall> call;
  runtime::WatchResult watched;
  torchscript::without_tracing([&] {
    watched = api::settle([&] {
      call = std::make_unique<PythonCall>(engine, arguments);
      return call->unless_interrupted([&] { return engine.function.force_watch(*call); });
    });
  });
  const std::string& name = engine.function.name();
  if (watched.refusal) {
    throw FallbackError(name + " cannot be traced with guards because " + watched.refusal->text() +
                        ". Unwrap it for a plain trace");
  }
  torchscript::Method method = api::method_of("guarded", name, {&watched.update.branch_set, 1});
  method.weights = call->inputs().weights;
  torchscript::trace_call(std::move(method), *watched.update.derivation, call->inputs().tensors,
                          call->outcome(/*to_keep=*/false).outputs);
  return std::move(call->result);
}

}  // namespace

runtime::WatchResult watch_call(Engine& engine, const py::tuple& args, const py::dict& kwargs) {
  PythonCall call(engine, py::make_tuple(args, kwargs));
  return call.unless_interrupted([&] { return engine.function.force_watch(call); });
}

RegionCall call_region(Engine& engine, Regions& regions, const py::tuple& args,
                       const py::dict& kwargs) {
  PythonCall call(engine, py::make_tuple(args, kwargs), &regions);
  const runtime::Service service = call.unless_interrupted([&] { return engine.function(call); });
  return {std::move(call.result), service, call.is_too_small};
}

py::object make_call(Engine& engine, const py::tuple& args, const py::dict& kwargs) {
  if (torchscript::is_tracing() && !runtime::stands_aside()) {
    return call_under_tracer(engine, py::make_tuple(args, kwargs));
  }
  PythonCall call(engine, py::make_tuple(args, kwargs));
  return call.unless_interrupted([&] {
    engine.function(call);
    return std::move(call.result);
  });
}

}  // namespace polytrace::python
