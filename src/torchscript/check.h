// What a plain trace does at other sizes. Every trace is taken and run in a forked process.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <functional>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "polytrace/reports.h"

namespace polytrace::torchscript {

using Tensors = std::vector<at::Tensor>;

// A call at one size: its tensors, and the model with the other arguments bound.
struct Example {
  Tensors inputs;
  std::function<Tensors(const Tensors&)> run;
};

// All but `fork` are called only in a child process.
struct Subject {
  std::function<Example(Size)> example;
  // The guards of the path at the first size that the second breaks. Unset if the model is itself
  // a trace, which can only be run.
  std::function<std::string(Size, Size)> branch_between;
  std::function<int()> fork;
};

// These throw std::invalid_argument or std::runtime_error with a message for the user.

CheckReport check(const Subject& subject, std::span<const Size> sizes);

struct FileInput {
  std::string name;
  std::function<std::vector<int64_t>(Size)> shape;
  c10::ScalarType dtype = at::kFloat;
};
CheckReport check_file(const std::filesystem::path& path, const std::string& method,
                       const std::vector<FileInput>& inputs, std::span<const Size> sizes);

}  // namespace polytrace::torchscript
