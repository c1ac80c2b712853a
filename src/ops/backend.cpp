#include "ops/backend.h"

#include "ops/element_of.h"

namespace polytrace::ops {
namespace {

bool has_data(const ir::Value& value) { return !value.is_lazy() && value.element_count() > 0; }

}  // namespace

Backend::Backend(std::string_view name, bool mixes_types, int64_t rows_to_repay_joining,
                 std::vector<ir::Kernel> kernels)
    : rows_to_repay_joining(rows_to_repay_joining),
      mixes_types_(mixes_types),
      kernels_(std::move(kernels)) {
  for (ir::Kernel& kernel : kernels_) kernel.backend = name;
}

bool Backend::takes(const ir::Program& program, const ir::Node& node) {
  return ir::all_values({node.results.data(), 1}, [&](ir::ValueId id) {
    return is_computed(program.values[id].dtype) && has_data(program.values[id]);
  });
}

const ir::Kernel* Backend::kernel_for(const ir::Program& program, const ir::Node& node) const {
  const auto kernel = std::ranges::find(kernels_, node.op.operator_name().name, &ir::Kernel::op);
  if (kernel == kernels_.end() || !takes(program, node)) return nullptr;
  const ir::Value& result = program[node.results[0]];
  const bool names_type = node.find("dtype") != nullptr;
  const ir::Argument* any_type = node.find(kernel->any_type);
  for (const ir::Argument& argument : node.arguments) {
    const bool may_differ = names_type || (mixes_types_ && &argument != node.arguments.data());
    const auto fits = [&](ir::ValueId id) {
      const ir::Value& value = program.values[id];
      return value.device == result.device && has_data(value) &&
             (&argument == any_type || value.dtype == result.dtype ||
              (may_differ && is_computed(value.dtype)));
    };
    if (!ir::all_values({&argument, 1}, fits)) return nullptr;
  }
  return kernel->supports == nullptr || kernel->supports(program, node) ? &*kernel : nullptr;
}

}  // namespace polytrace::ops
