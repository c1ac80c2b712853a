// Holds a subject against the plain model, size by size, and reports how it fares.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "polytrace/reports.h"

namespace polytrace::sweeping {

using Tensors = std::vector<at::Tensor>;
// From the tensors of a call, whose other arguments are bound, to those of its result.
using Run = std::function<Tensors(const Tensors&)>;

// The sizes to go through.
struct Itinerary {
  // Each size once. Throws std::invalid_argument if there is none, or they differ in length.
  static Itinerary of(std::span<const Size> sizes, const Ranges& ranges);

  std::vector<std::string> axes;
  std::vector<Size> sizes;
  std::vector<Hole> left_out;
};

// The call at one size.
struct Example {
  Tensors inputs;
  Run model;  // unset if there is none, so that only crashes are found
  Run subject;
  bool has_eagers_kernels = false;  // as a plain trace does
};

struct Subject {
  std::string name;  // as the start of a sentence
  std::function<Example(const Size&)> example_at;
  // How many of its calls have been replayed. If this is set, one at each size must be.
  std::function<int64_t()> replays;
  // Says why the latest was not.
  std::function<std::string()> fallback;
};

// The values are the marks in a report's grid.
enum class Verdict : char {
  Fine = '.',
  Crashes = 'X',
  Wrong = '!',
  NotReplayed = '?',
  ModelFails = '-',
  Error = 'E',
};

struct Trial {
  Verdict verdict = Verdict::Fine;
  std::string detail;

  bool fails() const { return verdict == Verdict::Crashes || verdict == Verdict::Wrong; }
};

// On copies of the inputs, and leaves the default generators as they were.
Tensors run_afresh(const Run& run, const Tensors& inputs);

// Calls the subject, and again for as long as `goes_on` says after that many calls.
Trial compare(const std::function<Example()>& make_example,
              const std::function<bool(int calls)>& goes_on);

// There is a trial for each size. `cause`, if set, explains the first failure of each kind.
CheckReport report_of(const std::string& subject, const Itinerary& itinerary,
                      std::span<const Trial> trials,
                      const std::function<std::string(const Size&)>& cause);

// All of that, in this process. Throws std::runtime_error if the model fails at every size.
CheckReport sweep(const Subject& subject, const Itinerary& itinerary);

}  // namespace polytrace::sweeping
