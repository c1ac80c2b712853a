#include "sweeping/sweep.h"

#include <ATen/Context.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/allclose.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <set>

#include "explore/progress.h"
#include "explore/wording.h"
#include "ir/program.h"
#include "trace/interception.h"

namespace polytrace::sweeping {
namespace {

using explore::gist_of;

// A first call is often made otherwise than the rest.
constexpr int kLeastCalls = 2;
constexpr int kMostCallsForAReplay = 6;

// With its gaps and overlaps.
at::Tensor copy_of(const at::Tensor& input) {
  if (ir::unsupported_kind(input) != nullptr) return input.clone();
  return ir::span_of(input).clone().as_strided(input.sizes(), input.strides());
}

// What a call returned, and then its inputs as it left them. A later call may write to either.
Tensors effects_of(const Run& run, const Tensors& inputs) {
  return run_afresh(
      [&](const Tensors& copies) {
        Tensors effects = run(copies);
        effects.insert(effects.end(), copies.begin(), copies.end());
        for (at::Tensor& effect : effects) effect = effect.clone();
        return effects;
      },
      inputs);
}

// Wrapped models stand aside inside a watch, and an abandoned one changes nothing else.
Tensors run_eagerly(const Run& run, const Tensors& inputs) {
  struct Idle final : trace::Interceptor {
    void on_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack) override {
      op.callBoxed(stack);
    }
    void on_hidden_read() override {}
  } idle;
  const trace::Interception interception(idle);
  trace::Interception::abandon();
  return effects_of(run, inputs);
}

// In 16 bits eager is itself a percent or two from the true result, and other kernels round in
// other places. That holds for a wider result too, if the inputs or autocast are that narrow.
double tolerance_for(const at::Tensor& result, const Example& example) {
  if (example.has_eagers_kernels) return result.element_size() < 4 ? 1e-2 : 1e-4;
  const c10::DeviceType device = result.device().type();
  const auto involves = [&](c10::ScalarType type) {
    return result.scalar_type() == type ||
           std::ranges::count(example.inputs, type, &at::Tensor::scalar_type) != 0 ||
           (at::autocast::is_autocast_available(device) &&
            at::autocast::is_autocast_enabled(device) &&
            at::autocast::get_autocast_dtype(device) == type);
  };
  return involves(at::kBFloat16)                            ? 0.2
         : involves(at::kHalf) || result.element_size() < 4 ? 0.03
                                                            : 1e-4;
}

// The model's effects once its inputs are moved by their last bit, which shows how many digits it
// settles itself. Whole numbers stay, since a model may count or choose by them. Empty if the model
// gives something else even for the same inputs.
Tensors nudged_effects(const Example& example, const Tensors& wanted) {
  const auto same = [](const at::Tensor& a, const at::Tensor& b) {
    return at::allclose(a, b, 0, 0, /*equal_nan=*/true);
  };
  const Run nudged = [&](const Tensors& inputs) {
    for (const at::Tensor& input : inputs) {
      if (input.scalar_type() != at::kFloat || ir::unsupported_kind(input) != nullptr) continue;
      const at::Tensor all = ir::span_of(input);
      all.copy_(all.where(all.eq(all.round()), all.nextafter(all.mul(2))));
    }
    return example.model(inputs);
  };
  try {
    const bool repeats =
        std::ranges::equal(run_eagerly(example.model, example.inputs), wanted, same);
    return repeats ? run_eagerly(nudged, example.inputs) : Tensors();
  } catch (const std::exception&) {
    return {};
  }
}

// Room for the model's own rounding, which even a subject without any error would be blamed for.
double noise_of(const at::Tensor& wanted, const at::Tensor& nudged, double typical) {
  if (nudged.sizes() != wanted.sizes() || nudged.dtype() != wanted.dtype()) return 0;
  const at::Tensor moves = nudged.sub(wanted).abs().nan_to_num(0, 0, 0);
  // By the median too, so that a few large or ill-conditioned values do not excuse all the others.
  return std::min(
      {4 * moves.max().item<double>(), 128 * moves.median().item<double>(), 1e-3 * typical});
}

// Empty if there is none beyond rounding.
std::string difference(const Tensors& got, const Tensors& wanted, const Example& example,
                       const Tensors& nudged = {}) {
  const size_t results = wanted.size() - example.inputs.size();
  if (got.size() != wanted.size()) {
    return c10::str("it returns ", got.size() - example.inputs.size(), " tensors, not ", results);
  }
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i].sizes() != wanted[i].sizes() || got[i].dtype() != wanted[i].dtype()) {
      return c10::str("result ", i, " is ", got[i].dtype(), got[i].sizes(), ", not ",
                      wanted[i].dtype(), wanted[i].sizes());
    }
    double relative = 0;
    double typical = 0;  // neither the largest value, which may be a mask's fill, nor ReLU's zero
    if (wanted[i].is_floating_point() || wanted[i].is_complex()) {
      const at::Tensor magnitudes = wanted[i].abs().nan_to_num(0, 0, 0);
      const at::Tensor others = magnitudes.masked_select(magnitudes.gt(0));
      if (others.numel() != 0) typical = others.median().item<double>();
      relative = tolerance_for(wanted[i], example);
    }
    const double noise =
        typical > 0 && nudged.size() == wanted.size() ? noise_of(wanted[i], nudged[i], typical) : 0;
    if (!at::allclose(got[i].to(wanted[i].device()), wanted[i], relative,
                      relative * typical + noise,
                      /*equal_nan=*/true)) {
      return i < results ? c10::str("result ", i, " has other values than the model's")
                         : c10::str("it leaves other values in input ", i - results);
    }
  }
  return {};
}

std::string heading(const std::string& subject, const Itinerary& itinerary,
                    const CheckReport& report) {
  const std::vector<std::string>& axes = itinerary.axes;
  std::string text =
      c10::str(subject, " crashes (X) at ", report.crashes.size(), " and is wrong (!) at ",
               report.wrong.size(), " of ", report.sizes.size(), " sizes");
  if (!report.not_replayed.empty())
    text += c10::str(", and is not replayed (?) at ", report.not_replayed.size());
  if (axes.size() == 1) text += ". " + axes[0] + " goes across";
  if (axes.size() > 1) text += ". " + axes[0] + " goes down and " + axes[1] + " across";
  if (axes.size() > 2)
    text += ", and a cell shows the worst over " + explore::joined(std::span(axes).subspan(2));
  return text + ".\n\n";
}

}  // namespace

Itinerary Itinerary::of(std::span<const Size> sizes, const Ranges& ranges) {
  if (sizes.empty()) throw std::invalid_argument("sizes is empty");
  Itinerary itinerary;
  for (size_t axis = 0; axis < sizes[0].values.size(); ++axis)
    itinerary.axes.push_back(axis < ranges.size() ? ranges[axis].name : c10::str("axis ", axis));
  std::set<Size> seen;
  for (const Size& size : sizes) {
    if (size.values.size() != itinerary.axes.size())
      throw std::invalid_argument(
          c10::str("the sizes ", sizes[0], " and ", size, " differ in length"));
    if (seen.insert(size).second) itinerary.sizes.push_back(size);
  }
  return itinerary;
}

Tensors run_afresh(const Run& run, const Tensors& inputs) {
  std::vector<std::pair<at::Generator, at::Tensor>> states;
  const auto keep_state = [&](c10::Device device) {
    const at::Generator& generator = at::globalContext().defaultGenerator(device);
    states.emplace_back(generator, generator.get_state());
  };
  keep_state(at::kCPU);
  Tensors copies;
  for (const at::Tensor& input : inputs) {
    if (!input.is_cpu()) keep_state(input.device());
    const size_t first =
        std::ranges::find_if(inputs,
                             [&](const at::Tensor& other) { return other.is_same(input); }) -
        inputs.begin();
    copies.push_back(first < copies.size() ? copies[first] : copy_of(input));
  }
  const auto restore = c10::make_scope_exit([&] {
    for (auto& [generator, state] : states) generator.set_state(state);
  });
  return run(copies);
}

Trial compare(const std::function<Example()>& make_example,
              const std::function<bool(int)>& goes_on) {
  Example example;
  Tensors wanted;
  try {
    example = make_example();
    if (example.model) wanted = run_eagerly(example.model, example.inputs);
  } catch (const std::exception& error) {
    return {Verdict::ModelFails, gist_of(error)};
  }
  for (int calls = 0; calls == 0 || goes_on(calls); ++calls) {
    Tensors got;
    try {
      got = effects_of(example.subject, example.inputs);
    } catch (const std::exception& error) {
      return {Verdict::Crashes, gist_of(error)};
    }
    std::string detail = example.model ? difference(got, wanted, example) : "";
    if (!detail.empty() && !example.has_eagers_kernels)
      detail = difference(got, wanted, example, nudged_effects(example, wanted));
    if (!detail.empty()) return {Verdict::Wrong, std::move(detail)};
  }
  return {};
}

CheckReport report_of(const std::string& subject, const Itinerary& itinerary,
                      std::span<const Trial> trials,
                      const std::function<std::string(const Size&)>& cause) {
  CheckReport report{.sizes = itinerary.sizes};
  std::vector<Size> working;
  std::vector<Size> failing;
  std::map<Size, char> marks;
  std::string firsts;
  for (size_t i = 0; i < trials.size(); ++i) {
    const Size& size = itinerary.sizes[i];
    const Trial& trial = trials[i];
    marks[size] = static_cast<char>(trial.verdict);
    const auto note = [&](Verdict verdict, std::vector<Size>& sizes, const char* wording) {
      if (trial.verdict != verdict) return;
      sizes.push_back(size);
      if (sizes.size() > 1) return;
      firsts += c10::str("\nAt ", size, " ", wording, ": ", trial.detail, "\n");
      if (cause && trial.fails()) firsts += "  " + cause(size) + "\n";
    };
    note(Verdict::Crashes, report.crashes, "it crashes");
    note(Verdict::Wrong, report.wrong, "it is wrong");
    note(Verdict::NotReplayed, report.not_replayed, "it is not replayed");
    note(Verdict::ModelFails, report.rejected, "the model itself fails (-)");
    if (trial.verdict == Verdict::Fine) working.push_back(size);
    if (trial.fails()) failing.push_back(size);
  }
  report.text = heading(subject, itinerary, report) + explore::draw_grid(marks, "X!?.-");
  if (const auto condition = explore::find_condition(working, failing, itinerary.axes))
    report.text += "\nIt works where " + *condition + "\n";
  report.text += firsts;
  for (const Hole& hole : itinerary.left_out)
    report.text += c10::str("\nLeft out at ", hole.size, ": ", hole.reason, "\n");
  return report;
}

CheckReport sweep(const Subject& subject, const Itinerary& itinerary) {
  const c10::NoGradGuard no_grad;
  explore::Progress progress("Sweeping", itinerary.sizes.size());
  std::vector<Trial> trials;
  for (const Size& size : itinerary.sizes) {
    const int64_t before = subject.replays ? subject.replays() : 0;
    const auto lacks_replay = [&] { return subject.replays && subject.replays() == before; };
    Trial trial = compare(
        [&] { return subject.example_at(size); },
        [&](int calls) { return calls < (lacks_replay() ? kMostCallsForAReplay : kLeastCalls); });
    if (trial.verdict == Verdict::Fine && lacks_replay())
      trial = {Verdict::NotReplayed, subject.fallback()};
    trials.push_back(std::move(trial));
    progress.advance();
  }
  CheckReport report = report_of(subject.name, itinerary, trials, {});
  if (report.rejected.size() == trials.size())
    throw std::runtime_error("the model itself fails at every size: " + trials[0].detail);
  return report;
}

}  // namespace polytrace::sweeping
