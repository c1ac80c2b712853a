#include "api/module_state.h"

#include <torch/nn/module.h>

#include "api/value_tree.h"
#include "runtime/keys.h"

namespace polytrace::api {

using runtime::append_bytes;

ModuleState::ModuleState(const detail::Model& model, const Options& options) {
  if (model.module) add_module(model.module);
  if (!model.script.isNone()) add_script_value(model.script);
  if (options.key) fingerprint += options.key();
}

void ModuleState::add_module(const std::shared_ptr<torch::nn::Module>& module) {
  modules_.push_back(module);
  append_bytes(fingerprint, reinterpret_cast<uintptr_t>(module.get()));
  append_bytes(fingerprint, module->is_training());
  for (const at::Tensor& tensor : module->parameters(/*recurse=*/false)) add_tensor(tensor);
  for (const at::Tensor& tensor : module->buffers(/*recurse=*/false)) add_tensor(tensor);
  for (const auto& child : module->children()) add_module(child);
  fingerprint += ';';
}

void ModuleState::add_script_value(const c10::IValue& value) {
  map_leaves(value, fingerprint, trace::Reason::UnguardableState, [&](const c10::IValue& leaf) {
    if (leaf.isTensor()) {
      add_tensor(leaf.toTensor());
    } else if (leaf.isObject() || leaf.isGenerator()) {
      objects_.push_back(leaf);
      append_bytes(fingerprint, reinterpret_cast<uintptr_t>(leaf.internalToPointer()));
      if (leaf.isGenerator()) return leaf;
      for (const c10::IValue& slot : leaf.toObjectRef().slots()) add_script_value(slot);
    } else {
      append_constant(fingerprint, leaf);
    }
    return leaf;
  });
}

void ModuleState::add_tensor(const at::Tensor& tensor) {
  append_bytes(fingerprint, reinterpret_cast<uintptr_t>(tensor.unsafeGetTensorImpl()));
  if (!tensor.defined()) return;
  tensors.push_back(tensor);
  append_bytes(fingerprint, tensor.key_set().raw_repr());
  append_bytes(fingerprint, tensor.scalar_type());
  append_bytes(fingerprint, tensor.requires_grad());
  append_bytes(fingerprint, tensor.dim());
  for (const int64_t size : tensor.sizes()) append_bytes(fingerprint, size);
}

std::string name_of(const detail::Model& model) {
  if (model.module) return model.module->name();
  return model.script.isObject() ? model.script.toObjectRef().name() : "function";
}

}  // namespace polytrace::api
