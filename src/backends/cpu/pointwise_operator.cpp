// Broadcasts a formula's inputs, and shares their elements out among the threads.
#include <ATen/ExpandUtils.h>
#include <ATen/TensorIterator.h>
#include <c10/util/strides.h>

#include "backends/cpu/arena.h"
#include "backends/cpu/operators.h"
#include "backends/cpu/pointwise.h"
#include "ops/formula.h"

namespace polytrace::cpu::operators {

at::Tensor pointwise(at::TensorList inputs, std::string_view formula,
                     at::ArrayRef<double> constants) {
  TORCH_CHECK(ops::formula::is_valid(formula, inputs.size(), constants.size()),
              "polytrace: ", formula, " is no formula for these operands");
  at::DimVector sizes;
  for (const at::Tensor& input : inputs) {
    TORCH_CHECK(input.is_cpu() && input.scalar_type() == at::kFloat && !input.is_neg() &&
                    !input._is_zerotensor(),
                "polytrace: a formula takes plain float32 CPU tensors");
    sizes = at::infer_size_dimvector(sizes, input.sizes());
  }
  const auto model = std::ranges::find_if(inputs, [&](const at::Tensor& input) {
    return input.sizes().equals(sizes) && std::ranges::count(input.strides(), 0) == 0;
  });
  at::Tensor output = model == inputs.end()
                          ? arena_empty(sizes, c10::contiguous_strides(sizes))
                          : arena_empty(sizes, at::infer_dense_strides(sizes, model->strides()));
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false).resize_outputs(false).add_output(output);
  for (const at::Tensor& input : inputs) config.add_const_input(input);
  config.build().for_each([&](char** data, const int64_t* strides, int64_t columns, int64_t rows) {
    const auto in_floats = [&](size_t index) { return strides[index] / int64_t{sizeof(float)}; };
    const size_t operands = inputs.size() + 1;
    std::array<Strided, ops::formula::kMostInputs> matrices{};
    for (size_t i = 1; i < operands; ++i)
      matrices[i - 1] = {reinterpret_cast<const float*>(data[i]), in_floats(operands + i),
                         in_floats(i)};
    evaluate({formula,
              {constants.data(), constants.size()},
              matrices,
              rows,
              columns,
              reinterpret_cast<float*>(data[0]),
              in_floats(operands)});
  });
  return output;
}

}  // namespace polytrace::cpu::operators
