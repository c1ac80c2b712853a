#include "torchscript/check.h"

#include <ATen/ops/ones.h>
#include <ATen/ops/randn.h>
#include <torch/csrc/jit/frontend/tracer.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>
#include <unistd.h>

#include <algorithm>

#include "explore/progress.h"
#include "torchscript/apart.h"
#include "torchscript/archive.h"
#include "torchscript/diagnosis.h"
#include "torchscript/syntax.h"
#include "trace/interception.h"
#include "trace/tape.h"

namespace polytrace::torchscript {
namespace {

using explore::size_name;
using sweeping::Example;
using sweeping::run_afresh;
using sweeping::Tensors;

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

sweeping::Run plain_trace(const Example& example) {
  Freezer freezer;
  {
    const trace::Interception interception(freezer);
    run_afresh(example.model, example.inputs);
  }
  const auto traced = [&](const torch::jit::Stack& stack) {
    torch::jit::tracer::getTracingState()->warn = false;
    Tensors inputs;
    for (const c10::IValue& input : stack) inputs.push_back(input.toTensor());
    const Tensors outputs = example.model(inputs);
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

// Lives in a child process, where it takes its trace on first use.
class Examiner {
 public:
  Examiner(const Checked& checked, Size origin) : checked_(checked), origin_(std::move(origin)) {}

  Trial examine(const Size& size) {
    const c10::NoGradGuard no_grad;
    torch::jit::setGraphExecutorOptimize(false);
    if (!std::exchange(has_begun_, true)) take_trace();
    Example example;
    const auto make_example = [&] {
      example = checked_.example_at(size);
      if (example.model) example.subject = trace_;
      example.has_eagers_kernels = true;
      return example;
    };
    Trial trial = sweeping::compare(make_example, [](int /*calls*/) { return false; });
    if (trial.verdict == Verdict::Crashes && !std::exchange(has_crashed_, true))
      trial.detail = diagnose([&] { run_afresh(example.subject, example.inputs); });
    return trial;
  }

 private:
  void take_trace() {
    const Example example = checked_.example_at(origin_);
    if (!std::ranges::all_of(example.inputs, &at::Tensor::is_cpu)) {
      throw std::invalid_argument("check runs on the CPU, since a forked process has no GPU");
    }
    if (example.model) trace_ = plain_trace(example);
  }

  const Checked& checked_;
  Size origin_;
  sweeping::Run trace_;
  bool has_begun_ = false;
  bool has_crashed_ = false;
};

std::vector<Trial> try_trace(const Checked& checked, const Size& origin,
                             std::span<const Size> sizes, bool until_failure) {
  explore::Progress progress(
      checked.branch_between ? "Trying a trace of " + size_name(origin) : "Trying", sizes.size());
  Examiner examiner(checked, origin);
  std::vector<Trial> trials;
  try_apart(
      sizes.size(), checked.fork, [&](size_t i) { return examiner.examine(sizes[i]); },
      [&](size_t /*index*/, Trial trial) {
        progress.advance();
        trials.push_back(std::move(trial));
        return !until_failure || !trials.back().fails();
      });
  return trials;
}

// Follows the failures: a size that one trace cannot serve is the next to be traced, and the first
// to be tried.
std::optional<Size> find_safe_size(const Checked& checked, std::vector<Size> sizes,
                                   std::vector<Size> candidates) {
  const auto bring_forward = [](std::vector<Size>& all, const Size& size) {
    std::ranges::stable_partition(all, [&](const Size& other) { return other == size; });
  };
  for (size_t tried = 0; tried < kMostOtherTraces && !candidates.empty(); ++tried) {
    Size origin = candidates[0];
    std::erase(candidates, origin);
    const std::vector<Trial> trials = try_trace(checked, origin, sizes, /*until_failure=*/true);
    if (!trials.back().fails()) return origin;
    const Size failure = sizes[trials.size() - 1];
    bring_forward(sizes, failure);
    bring_forward(candidates, failure);
  }
  return std::nullopt;
}

std::string describe_branch(const Checked& checked, const Size& origin, const Size& size) {
  std::string text;
  try_apart(
      1, checked.fork,
      [&](size_t /*index*/) {
        const c10::NoGradGuard no_grad;
        return Trial{Verdict::Fine, checked.branch_between(origin, size)};
      },
      [&](size_t /*index*/, const Trial& trial) {
        text = trial.detail;
        return true;
      });
  return text;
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

CheckReport check(const Checked& checked, const sweeping::Itinerary& itinerary) {
  const std::vector<Size>& sizes = itinerary.sizes;
  const std::vector<Trial> trials = try_trace(checked, sizes[0], sizes, /*until_failure=*/false);
  if (!checked.branch_between) {
    CheckReport report = sweeping::report_of("The trace", itinerary, trials, {});
    if (report.crashes.size() == sizes.size())
      report.text += "\nNo size works, so the shapes or dtypes given may be wrong.\n";
    report.text +=
        "\nSilent errors can be found only with the original model: give it to polytrace.check.\n";
    return report;
  }
  CheckReport report = sweeping::report_of(
      "A plain trace taken at " + size_name(sizes[0]), itinerary, trials,
      [&](const Size& size) { return describe_branch(checked, sizes[0], size); });
  std::vector<Size> failing;
  for (size_t i = 0; i < sizes.size(); ++i) {
    if (trials[i].fails()) failing.push_back(sizes[i]);
  }
  report.safe_size = failing.empty() ? sizes[0] : find_safe_size(checked, sizes, failing);
  if (failing.empty()) return report;
  report.text += report.safe_size ? "\nA plain trace taken at " + size_name(*report.safe_size) +
                                        " serves them all.\n"
                                  : "\nNo size was found whose plain trace serves them all.\n";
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
  const auto example = [&](const Size& size) {
    Example made{.subject = run};
    for (const FileInput& input : ordered) {
      const auto make = [&](const std::vector<int64_t>& shape) {
        return c10::isFloatingType(input.dtype) ? at::randn(shape) : at::ones(shape);
      };
      made.inputs.push_back(make(input.shape(size)).to(input.dtype));
    }
    return made;
  };
  return check({example, {}, ::fork}, sweeping::Itinerary::of(sizes, {{"H", 1, 1}, {"W", 1, 1}}));
}

}  // namespace polytrace::torchscript
