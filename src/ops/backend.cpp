#include "ops/backend.h"

namespace polytrace::ops {

Backend::Backend(std::string_view name, std::vector<c10::ScalarType> types,
                 int64_t rows_to_repay_joining, std::vector<ir::Kernel> kernels)
    : rows_to_repay_joining(rows_to_repay_joining),
      types_(std::move(types)),
      kernels_(std::move(kernels)) {
  for (ir::Kernel& kernel : kernels_) kernel.backend = name;
}

bool Backend::takes(const ir::Program& program, const ir::Node& node) const {
  const ir::Value& result = program[node.results[0]];
  const auto is_alike = [&](ir::ValueId id) {
    const ir::Value& value = program.values[id];
    return value.dtype == result.dtype && value.device == result.device && !value.is_lazy() &&
           value.element_count() > 0;
  };
  return std::ranges::count(types_, result.dtype) != 0 &&
         ir::all_values(node.arguments, is_alike) &&
         ir::all_values({node.results.data(), 1}, is_alike);
}

const ir::Kernel* Backend::kernel_for(const ir::Program& program, const ir::Node& node) const {
  const auto kernel = std::ranges::find(kernels_, node.op.operator_name().name, &ir::Kernel::op);
  const bool supports = kernel != kernels_.end() && takes(program, node) &&
                        (kernel->supports == nullptr || kernel->supports(program, node));
  return supports ? &*kernel : nullptr;
}

}  // namespace polytrace::ops
