// A sweep of a plain trace. Every trace is taken and run in a forked process.
#pragma once

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "sweeping/sweep.h"

namespace polytrace::torchscript {

// All but `fork` are called only in a child process.
struct Checked {
  // With the model, or else with a subject that is a trace already.
  std::function<sweeping::Example(const Size&)> example_at;
  // The guards of the path at the first size that the second breaks. Unset if the model is itself
  // a trace, which can only be run.
  std::function<std::string(const Size&, const Size&)> branch_between;
  std::function<int()> fork;
};

// These throw std::invalid_argument or std::runtime_error with a message for the user.

CheckReport check(const Checked& checked, const sweeping::Itinerary& itinerary);

struct FileInput {
  std::string name;
  std::function<std::vector<int64_t>(const Size&)> shape;
  c10::ScalarType dtype = at::kFloat;
};
CheckReport check_file(const std::filesystem::path& path, const std::string& method,
                       const std::vector<FileInput>& inputs, std::span<const Size> sizes);

}  // namespace polytrace::torchscript
