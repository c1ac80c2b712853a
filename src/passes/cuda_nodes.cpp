#include "passes/cuda_nodes.h"

#include <algorithm>

#include "backends/cuda/backend.h"

namespace polytrace::passes {

bool suits_cuda_kernels(const Tape& tape, const Node& node) {
  constexpr c10::DispatchKeySet kLazy{c10::DispatchKey::Negative, c10::DispatchKey::ZeroTensor};
  const ir::Value* first = nullptr;
  bool suits = tape.modes[node.modes].autocast == decltype(ir::Modes::autocast){};
  const auto check = [&](ValueId id) {
    const ir::Value& value = tape.values[id];
    if (first == nullptr) first = &value;
    suits = suits && value.dtype == first->dtype && value.device == first->device &&
            !value.keys.has_any(kLazy) && c10::multiply_integers(value.sizes) > 0;
  };
  ir::for_each_value(node.arguments, check);
  ir::for_each_value(node.results, check);
  return suits && first != nullptr &&
         (first->dtype == at::kHalf || first->dtype == at::kBFloat16 ||
          first->dtype == at::kFloat) &&
         cuda::backend_for(first->device) != nullptr;
}

bool is_all(const Argument& list, int64_t number) {
  return std::ranges::all_of(list.constant.toDimVector(), [&](int64_t n) { return n == number; });
}

}  // namespace polytrace::passes
