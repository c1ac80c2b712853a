// What C++ can see of a model's state.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "polytrace/native_function.h"

namespace polytrace::api {

struct ModuleState {
  // Throws trace::Refused.
  ModuleState(const detail::Model& model, const Options& options);

  // Equal for equal states, as long as the earlier one is alive to keep its addresses from reuse.
  std::string fingerprint;
  std::vector<at::Tensor> tensors;

 private:
  void add_module(const std::shared_ptr<torch::nn::Module>& module);
  void add_script_value(const c10::IValue& value);
  void add_tensor(const at::Tensor& tensor);

  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
  std::vector<c10::IValue> objects_;
};

// The class's name, or "function".
std::string name_of(const detail::Model& model);

}  // namespace polytrace::api
