#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "backends/cpu/arena.h"
#include "backends/cpu/operands.h"
#include "backends/cpu/operators.h"
#include "backends/cpu/pointwise.h"
#include "ops/formula.h"
#include "ops/references.h"

namespace polytrace::cpu::operators {
namespace {

std::array<int64_t, 3> row_strides(const at::Tensor& tensor) {
  return {tensor.stride(0), tensor.stride(1), tensor.stride(2)};
}

}  // namespace

at::Tensor pointwise(at::TensorList inputs, std::string_view formula,
                     at::ArrayRef<double> constants, std::optional<at::ScalarType> dtype) {
  const ops::Layout layout = ops::formula_layout(inputs, formula, constants);
  at::Tensor output =
      arena_empty(layout.sizes, layout.strides, dtype.value_or(inputs[0].scalar_type()));
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false).check_all_same_dtype(false).resize_outputs(false);
  config.add_output(output);
  std::array<Element, ops::formula::kMostInputs + 1> types{target_of(output).type};
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_operand(inputs[i], "an input", 0);
    config.add_const_input(inputs[i]);
    types[i + 1] = source_of(inputs[i]).type;
  }
  config.build().for_each([&](char** data, const int64_t* strides, int64_t columns, int64_t rows) {
    const size_t operands = inputs.size() + 1;
    std::array<Strided, ops::formula::kMostInputs> matrices{};
    for (size_t i = 1; i < operands; ++i) {
      const int64_t size = size_of(types[i]);
      matrices[i - 1] = {{data[i], types[i]}, strides[operands + i] / size, strides[i] / size};
    }
    evaluate({formula,
              {constants.data(), constants.size()},
              matrices,
              rows,
              columns,
              {data[0], types[0]},
              strides[operands] / size_of(types[0])});
  });
  return output;
}

at::Tensor rotary(at::TensorList parts, const at::Tensor& cosines, const at::Tensor& sines,
                  bool halves, int64_t dim, std::optional<at::ScalarType> dtype) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const ops::Layout layout = ops::rotary_layout(parts, dim);
  at::Tensor output =
      arena_empty(layout.sizes, layout.strides, dtype.value_or(parts[0].scalar_type()));
  ops::for_each_rotated_part(parts, cosines, sines, dim, output, [&](const ops::RotatedPart& part) {
    const at::Tensor input = with_dense_rows(part.input);
    const at::IntArrayRef sizes = input.sizes();
    rotate({{sizes[0], sizes[1], sizes[2], sizes[3]},
            halves,
            {source_of(input), row_strides(input)},
            {part.cosines.const_data_ptr<float>(), row_strides(part.cosines)},
            {part.sines.const_data_ptr<float>(), row_strides(part.sines)},
            {target_of(part.output), row_strides(part.output)}});
  });
  return output;
}

at::Tensor geglu(const at::Tensor& input) {
  check_operand(input, "input", 1);
  TORCH_CHECK(input.size(-1) % 2 == 0, "polytrace: geglu needs an even last size, but got ",
              input.sizes());
  const int64_t width = input.size(-1) / 2;
  const Dense values(input, last(input));
  at::Tensor output = dense_empty(with_last_size(input, width), last(input), input.scalar_type());
  cpu::geglu(values.data(), output.numel() / width, width, target_of(output));
  return output;
}

}  // namespace polytrace::cpu::operators
