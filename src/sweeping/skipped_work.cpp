#include "sweeping/skipped_work.h"

#include "ir/program.h"

namespace polytrace::sweeping {
namespace {

const c10::StorageImpl* memory_of(const at::Tensor& tensor) {
  return tensor.storage().unsafeGetStorageImpl();
}

bool reads_only_metadata(const c10::OperatorHandle& op, size_t argument) {
  const std::string& name = op.operator_name().name;
  if (name.starts_with("aten::new_") || name.ends_with("_like")) return argument == 0;
  return (name == "aten::to" || name.ends_with("_as")) && argument == 1;
}

}  // namespace

// Another tensor over the same memory, so that the model's own references can be counted.
at::Tensor SkippedWork::hold(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.key_set().has(kMark)) return tensor;
  ++holds_[memory_of(tensor)];
  return with_keys(tensor, tensor.key_set().remove(kMark));
}

void SkippedWork::begin(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  Step step{op};
  for (const c10::IValue& argument : arguments) {
    step.arguments.push_back(argument.isTensor() ? hold(argument.toTensor()) : argument);
    if (!argument.isList() || !ir::holds_tensors(argument)) continue;
    c10::impl::GenericList list = argument.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      if (list.get(i).isTensor()) list.set(i, hold(list.get(i).toTensor()));
    }
    step.arguments.back() = list;
  }
  steps_.push_back(std::move(step));
}

void SkippedWork::end(std::span<const c10::IValue> results, bool is_huge) {
  Step& step = steps_.back();
  step.is_huge = is_huge;
  for (const c10::IValue& result : results) {
    for (const at::Tensor& tensor : ir::tensors_in(result)) {
      if (tensor.defined() && !holds_.contains(memory_of(tensor))) made_.insert(memory_of(tensor));
      step.results.push_back(hold(tensor));
    }
  }
}

void SkippedWork::make_up() {
  std::set<const c10::StorageImpl*> needed;
  std::vector<Step*> chosen;
  const auto is_needed = [&](const at::Tensor& tensor) {
    if (!tensor.defined() || !made_.contains(memory_of(tensor))) return false;
    return needed.contains(memory_of(tensor)) ||
           tensor.storage().use_count() > holds_[memory_of(tensor)];
  };
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    if (std::ranges::none_of(step->results, is_needed)) continue;
    if (step->is_huge) {
      throw std::runtime_error("the model has kept a tensor that needs " + ir::name_of(step->op) +
                               ", and so has no values. Load the model again");
    }
    chosen.push_back(&*step);
    for (size_t i = 0; i < step->arguments.size(); ++i) {
      for (const at::Tensor& tensor : ir::tensors_in(step->arguments[i])) {
        if (tensor.defined() && !reads_only_metadata(step->op, i)) needed.insert(memory_of(tensor));
      }
    }
  }
  for (auto step = chosen.rbegin(); step != chosen.rend(); ++step) {
    torch::jit::Stack stack = (*step)->arguments;
    (*step)->op.callBoxed(stack);
    auto blank = (*step)->results.begin();
    for (const c10::IValue& result : stack) {
      for (const at::Tensor& tensor : ir::tensors_in(result)) {
        if (tensor.defined() && !blank->is_alias_of(tensor)) blank->copy_(tensor);
        ++blank;
      }
    }
  }
}

at::Tensor with_keys(const at::Tensor& tensor, c10::DispatchKeySet keys) {
  at::Tensor twin = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(tensor.storage()), keys,
                                                             tensor.dtype());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  return twin;
}

}  // namespace polytrace::sweeping
