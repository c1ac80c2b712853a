// Turns what a wrapped model has learned into TorchScript: a file, or a call inside a trace.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/util/FunctionRef.h>

#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "runtime/branch_set.h"
#include "runtime/call.h"

namespace polytrace::torchscript {

struct Method {
  std::string name;   // "decode"
  std::string model;  // "AutoencoderKL.decode"
  std::vector<std::string> input_names;
  std::vector<runtime::Branch> branches;
  std::vector<at::Tensor> weights;  // what the model has in its slots
  // Which of a tape's outputs to return, of those that are tensors. Unset means all.
  std::function<std::vector<size_t>(const runtime::Recipe&)> select;
};

// These throw std::runtime_error with a message for the user.

// A torch::jit::Module, which shares the model's weights.
c10::IValue module_of(std::span<const Method> methods);
void export_file(std::span<const Method> methods, const std::filesystem::path& path);
// The module in an exported file, or in a saved guarded trace.
c10::IValue load_export(const std::filesystem::path& path, std::optional<c10::Device> device);
// Without the traceback, if the file refuses the call.
c10::IValue run_method(const c10::IValue& module, const std::string& name,
                       std::vector<c10::IValue> arguments);

bool is_tracing();
void without_tracing(c10::function_ref<void()> work);
// Tells the tracer that `outputs` came of `inputs` by the guarded dispatch of `method`.
// The call was made already, and followed `taken`.
void trace_call(Method method, const runtime::Derivation& taken, std::span<const at::Tensor> inputs,
                std::span<const c10::IValue> outputs);

}  // namespace polytrace::torchscript
