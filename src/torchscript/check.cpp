#include "torchscript/check.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <unistd.h>

#include <algorithm>

#include "torchscript/apart.h"
#include "torchscript/archive.h"
#include "torchscript/condition.h"
#include "torchscript/diagnosis.h"
#include "torchscript/progress.h"
#include "torchscript/syntax.h"
#include "trace/interception.h"
#include "trace/tape.h"

namespace polytrace::torchscript {
namespace {

using Runner = std::function<Tensors(const Tensors&)>;

constexpr size_t kMostOtherTraces = 16;

void append_tensors(const c10::IValue& tree, Tensors& tensors) {
  tree.visit([&](const c10::IValue& item) {
    if (item.isTensor()) tensors.push_back(item.toTensor());
    return false;
  });
}

// The tracer refuses to make a constant of a tensor that requires gradients.
struct Freezer final : trace::Interceptor {
  void on_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack) override {
    for (const c10::IValue& argument : stack) {
      for (const at::Tensor& tensor : ir::tensors_in(argument)) {
        if (tensor.defined() && tensor.requires_grad() && tensor.is_leaf()) {
          tensor.set_requires_grad(false);
        }
      }
    }
    op.callBoxed(stack);
  }
  void on_hidden_read() override {}
};

// On copies of the inputs, and with the same random numbers each time.
Tensors run_afresh(const Runner& run, const Tensors& inputs) {
  Tensors copies;
  for (const at::Tensor& input : inputs) copies.push_back(input.clone());
  at::Generator generator = at::detail::getDefaultCPUGenerator();
  generator.set_current_seed(0);
  return run(copies);
}

Runner plain_trace(const Example& example) {
  Freezer freezer;
  {
    const trace::Interception interception(freezer);
    run_afresh(example.run, example.inputs);
  }
  const auto traced = [&](const torch::jit::Stack& stack) {
    torch::jit::tracer::getTracingState()->warn = false;
    Tensors inputs;
    for (const c10::IValue& input : stack) inputs.push_back(input.toTensor());
    const Tensors outputs = example.run(inputs);
    return torch::jit::Stack(outputs.begin(), outputs.end());
  };
  torch::jit::Stack inputs;
  for (const at::Tensor& input : example.inputs) inputs.emplace_back(input.clone());
  const auto state =
      torch::jit::tracer::trace(inputs, traced, [](const at::Tensor&) { return ""; }).first;
  const auto function = std::make_shared<torch::jit::GraphFunction>("trace", state->graph, nullptr);
  return [function](const Tensors& given) {
    torch::jit::Stack stack(given.begin(), given.end());
    function->getSchema().checkAndNormalizeInputs(stack);
    function->get_executor().run(stack);
    Tensors outputs;
    for (const c10::IValue& output : stack) append_tensors(output, outputs);
    return outputs;
  };
}

// Empty if there is none beyond rounding.
std::string difference(const Tensors& got, const Tensors& wanted) {
  if (got.size() != wanted.size()) {
    return c10::str("it returns ", got.size(), " tensors, not ", wanted.size());
  }
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i].sizes() != wanted[i].sizes() || got[i].dtype() != wanted[i].dtype()) {
      return c10::str("result ", i, " is ", got[i].dtype(), got[i].sizes(), ", not ",
                      wanted[i].dtype(), wanted[i].sizes());
    }
    double relative = 0;
    double typical = 0;  // not the largest value, which may be a mask's fill
    if (wanted[i].numel() != 0 && (wanted[i].is_floating_point() || wanted[i].is_complex())) {
      typical = wanted[i].abs().nan_to_num(0, 0, 0).median().item<double>();
      relative = wanted[i].element_size() < 4 ? 1e-2 : 1e-4;
    }
    if (!at::allclose(got[i], wanted[i], relative, relative * typical, /*equal_nan=*/true)) {
      return c10::str("result ", i, " has other values than the model's");
    }
  }
  return {};
}

// Lives in a child process, where it takes its trace on first use.
class Examiner {
 public:
  Examiner(const Subject& subject, Size origin) : subject_(subject), origin_(origin) {}

  Trial examine(Size size) {
    const c10::NoGradGuard no_grad;
    torch::jit::setGraphExecutorOptimize(false);
    const Example example = subject_.example(size);
    if (!std::ranges::all_of(example.inputs, &at::Tensor::is_cpu)) {
      throw std::invalid_argument("check runs on the CPU, since a forked process has no GPU");
    }
    const bool has_model = static_cast<bool>(subject_.branch_between);
    if (has_model && !trace_) trace_ = plain_trace(subject_.example(origin_));
    const Runner& traced = has_model ? trace_ : example.run;
    Tensors wanted;
    try {
      if (has_model) wanted = run_afresh(example.run, example.inputs);
    } catch (const std::exception& error) {
      return {Verdict::ModelFails, gist_of(error)};
    }
    Tensors got;
    try {
      got = run_afresh(traced, example.inputs);
    } catch (const std::exception& error) {
      if (std::exchange(has_crashed_, true)) return {Verdict::Crashes, gist_of(error)};
      return {Verdict::Crashes, diagnose([&] { run_afresh(traced, example.inputs); })};
    }
    std::string detail = has_model ? difference(got, wanted) : "";
    return {detail.empty() ? Verdict::Fine : Verdict::Wrong, std::move(detail)};
  }

 private:
  const Subject& subject_;
  Size origin_;
  Runner trace_;
  bool has_crashed_ = false;
};

bool fails(const Trial& trial) {
  return trial.verdict == Verdict::Crashes || trial.verdict == Verdict::Wrong;
}

std::vector<Trial> sweep(const Subject& subject, Size origin, std::span<const Size> sizes,
                         bool until_failure) {
  Progress progress(subject.branch_between ? "Trying a trace of " + size_name(origin) : "Trying",
                    sizes.size());
  Examiner examiner(subject, origin);
  std::vector<Trial> trials;
  try_apart(
      sizes.size(), subject.fork, [&](size_t i) { return examiner.examine(sizes[i]); },
      [&](size_t /*index*/, Trial trial) {
        progress.advance();
        trials.push_back(std::move(trial));
        return !until_failure || !fails(trials.back());
      });
  return trials;
}

// Follows the failures: a size that one trace cannot serve is the next to be traced, and the first
// to be tried.
std::optional<Size> find_safe_size(const Subject& subject, std::vector<Size> sizes,
                                   std::vector<Size> candidates) {
  const auto bring_forward = [](std::vector<Size>& all, Size size) {
    std::ranges::stable_partition(all, [&](Size other) { return other == size; });
  };
  for (size_t tried = 0; tried < kMostOtherTraces && !candidates.empty(); ++tried) {
    const Size origin = candidates[0];
    std::erase(candidates, origin);
    const std::vector<Trial> trials = sweep(subject, origin, sizes, /*until_failure=*/true);
    if (!fails(trials.back())) return origin;
    const Size failure = sizes[trials.size() - 1];
    bring_forward(sizes, failure);
    bring_forward(candidates, failure);
  }
  return std::nullopt;
}

std::string describe_branch(const Subject& subject, Size origin, Size size) {
  std::string text;
  try_apart(
      1, subject.fork,
      [&](size_t /*index*/) {
        const c10::NoGradGuard no_grad;
        return Trial{Verdict::Fine, subject.branch_between(origin, size)};
      },
      [&](size_t /*index*/, const Trial& trial) {
        text = "  " + trial.detail + "\n";
        return true;
      });
  return text;
}

std::string describe_first(const Subject& subject, std::span<const Size> sizes,
                           const std::vector<Trial>& trials, Verdict verdict, const char* wording) {
  const auto first = std::ranges::find(trials, verdict, &Trial::verdict);
  if (first == trials.end()) return {};
  const Size size = sizes[first - trials.begin()];
  const bool has_branch = subject.branch_between && fails(*first);
  return c10::str("\nAt ", size_name(size), " ", wording, ": ", first->detail, "\n",
                  has_branch ? describe_branch(subject, sizes[0], size) : "");
}

// In the order of the method's arguments, as far as they are given.
std::vector<FileInput> match_arguments(const c10::FunctionSchema& schema,
                                       const std::vector<FileInput>& inputs) {
  const auto formals = std::span(schema.arguments()).subspan(1);
  std::vector<std::string> names;
  for (const c10::Argument& formal : formals) names.push_back(formal.name());
  const std::string takes = ": " + schema.name() + " takes " + joined(names);
  for (const FileInput& input : inputs) {
    if (std::ranges::count(names, input.name) == 0) {
      throw std::invalid_argument("there is no argument " + input.name + takes);
    }
  }
  std::vector<FileInput> ordered;
  for (const c10::Argument& formal : formals) {
    const auto input = std::ranges::find(inputs, formal.name(), &FileInput::name);
    if (input == inputs.end() && formal.default_value()) continue;
    if (!c10::TensorType::get()->isSubtypeOf(*formal.type())) {
      throw std::invalid_argument(c10::str("the argument ", formal.name(), " is not a tensor but ",
                                           formal.type()->annotation_str()));
    }
    if (input == inputs.end()) {
      throw std::invalid_argument("the argument " + formal.name() + " needs a --shape" + takes);
    }
    ordered.push_back(*input);
  }
  return ordered;
}

}  // namespace

CheckReport check(const Subject& subject, std::span<const Size> sizes) {
  if (sizes.empty()) throw std::invalid_argument("sizes is empty");
  const std::vector<Trial> trials = sweep(subject, sizes[0], sizes, /*until_failure=*/false);
  CheckReport report;
  std::vector<Size> working;
  std::vector<Size> failing;
  std::map<Size, char> marks;
  for (size_t i = 0; i < sizes.size(); ++i) {
    marks[sizes[i]] = static_cast<char>(trials[i].verdict);
    if (trials[i].verdict == Verdict::Fine) working.push_back(sizes[i]);
    if (trials[i].verdict == Verdict::Crashes) report.crashes.push_back(sizes[i]);
    if (trials[i].verdict == Verdict::Wrong) report.wrong.push_back(sizes[i]);
    if (fails(trials[i])) failing.push_back(sizes[i]);
  }

  std::string& text = report.text;
  if (subject.branch_between) {
    text = c10::str("A plain trace taken at ", size_name(sizes[0]), " crashes (X) at ",
                    report.crashes.size(), " and is wrong (!) at ", report.wrong.size());
  } else {
    text = c10::str("The trace crashes (X) at ", report.crashes.size());
  }
  text += c10::str(" of ", sizes.size(), " sizes. H goes down and W across.\n\n", draw_grid(marks));
  if (const auto condition = find_condition(working, failing)) {
    text += "\nIt works where " + *condition + "\n";
  }
  text += describe_first(subject, sizes, trials, Verdict::Crashes, "it crashes");
  text += describe_first(subject, sizes, trials, Verdict::Wrong, "it is wrong");
  text += describe_first(subject, sizes, trials, Verdict::ModelFails, "the model itself fails (-)");
  if (!subject.branch_between) {
    if (working.empty()) text += "\nNo size works, so the shapes or dtypes given may be wrong.\n";
    text +=
        "\nSilent errors can be found only with the original model: give it to polytrace.check.\n";
  } else if (failing.empty()) {
    report.safe_size = sizes[0];
  } else {
    report.safe_size = find_safe_size(subject, {sizes.begin(), sizes.end()}, failing);
    text += report.safe_size
                ? "\nA plain trace taken at " + size_name(*report.safe_size) + " serves them all.\n"
                : "\nNo size was found whose plain trace serves them all.\n";
  }
  return report;
}

CheckReport check_file(const std::filesystem::path& path, const std::string& method,
                       const std::vector<FileInput>& inputs, std::span<const Size> sizes) {
  const torch::jit::Module module = open_module(path, at::kCPU);
  const auto found = module.find_method(method);
  if (!found) {
    std::vector<std::string> names;
    for (const torch::jit::Method& other : module.get_methods()) {
      if (!other.name().starts_with('_')) names.push_back(other.name());
    }
    throw std::invalid_argument(
        c10::str(path.string(), " has no method ", method, "; it has ", joined(names)));
  }
  const std::vector<FileInput> ordered = match_arguments(found->function().getSchema(), inputs);
  const auto run = [&](const Tensors& tensors) {
    torch::jit::Kwargs arguments;
    for (size_t i = 0; i < tensors.size(); ++i) arguments[ordered[i].name] = tensors[i];
    (*found)({}, arguments);
    return Tensors();
  };
  const auto example = [&](Size size) {
    Example made{{}, run};
    for (const FileInput& input : ordered) {
      const auto make = [&](const std::vector<int64_t>& shape) {
        return c10::isFloatingType(input.dtype) ? at::randn(shape) : at::ones(shape);
      };
      made.inputs.push_back(make(input.shape(size)).to(input.dtype));
    }
    return made;
  };
  return check({example, {}, ::fork}, sizes);
}

}  // namespace polytrace::torchscript
