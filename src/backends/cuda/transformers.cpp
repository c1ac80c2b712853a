#include "backends/cuda/transformers.h"

#include <ATen/TensorIterator.h>
#include <ATen/ops/_int_mm.h>
#include <ATen/ops/empty_strided.h>

#include <numeric>

#include "ops/fp8_linear.h"
#include "ops/references.h"

namespace polytrace::cuda {
namespace {

at::Tensor empty_in(const ops::Layout& layout, const at::Tensor& like,
                    std::optional<at::ScalarType> dtype) {
  return at::empty_strided(layout.sizes, layout.strides,
                           like.options().dtype(dtype.value_or(like.scalar_type())));
}

std::pair<at::Tensor, at::Tensor> quantize_rows(const at::Tensor& matrix, at::ScalarType dtype) {
  Operands operands(matrix, matrix.size(1));
  const void* source = operands.read(matrix);
  const at::Tensor scales = operands.make({matrix.size(0), 1}, at::kFloat);
  const at::Tensor output = operands.make(matrix.sizes(), dtype);
  const RowTiling tiling{matrix.size(0), matrix.size(1), operands.pack()};
  operands.launch(QuantizeRows{tiling, source, scales.mutable_data_ptr<float>(),
                               output.mutable_data_ptr(), dtype == at::kChar});
  return {output, scales};
}

std::pair<at::Tensor, at::Tensor> round_to_int8(const at::Tensor& matrix) {
  TORCH_CHECK(matrix.size(1) % ops::kRotatedColumns == 0 && matrix.size(1) <= ops::kMostInt8Depth,
              "polytrace: cannot multiply rows of ", matrix.size(1), " in int8");
  Operands operands(matrix, 1);
  const void* source = operands.read(matrix);
  const at::Tensor rotated = operands.make(matrix.sizes(), at::kFloat);
  const Tiling tiling =
      Tiling::of(1, matrix.size(0), matrix.size(1) / ops::kRotatedColumns, 1, 4096, 1);
  operands.launch(RotateRows{{tiling}, source, rotated.mutable_data_ptr<float>()});
  return quantize_rows(rotated, at::kChar);
}

}  // namespace

at::Tensor pointwise(at::TensorList inputs, std::string_view formula,
                     at::ArrayRef<double> constants, std::optional<at::ScalarType> dtype) {
  at::Tensor output = empty_in(ops::formula_layout(inputs, formula, constants), inputs[0], dtype);
  at::TensorIteratorConfig config;
  config.set_check_mem_overlap(false).check_all_same_dtype(false).resize_outputs(false);
  config.add_output(output);
  for (const at::Tensor& input : inputs) config.add_const_input(input);
  // Its dimensions are as few as can be, and the innermost comes first.
  const at::TensorIterator walk = config.build();
  if (walk.ndim() > 3) return ops::pointwise(inputs, formula, constants, dtype);
  at::DimVector sizes(walk.shape());
  sizes.resize(3, 1);
  // One long row would leave most of a block's threads idle.
  constexpr int64_t kFoldedWidth = 512;
  const bool folds = walk.ndim() == 1;
  if (folds) sizes[0] = std::gcd(sizes[0], kFoldedWidth);
  if (folds) sizes[1] = output.numel() / sizes[0];

  Operands operands(output, sizes[0]);
  Formula kernel{};
  for (size_t i = 0; i < inputs.size(); ++i) {
    at::DimVector strides(walk.strides(static_cast<int64_t>(i) + 1));
    strides.resize(3, 0);
    for (int64_t& stride : strides) stride /= inputs[i].element_size();
    if (folds) strides[1] = strides[0] * sizes[0];
    if (strides[0] > 1) operands.read_singly();
    const at::IntArrayRef rows = at::IntArrayRef(strides).slice(strides[0] == 0 ? 3 : 1);
    kernel.inputs[i] = {operands.read_any(inputs[i], rows), strides[2], strides[1], strides[0]};
  }
  kernel.tiling = Tiling::of(sizes[2], sizes[1], sizes[0], operands.pack());
  kernel.output = output.mutable_data_ptr();
  kernel.count = static_cast<int>(formula.copy(kernel.steps, formula.size()));
  std::ranges::transform(constants, kernel.constants,
                         [](double constant) { return static_cast<float>(constant); });
  operands.launch(kernel);
  return output;
}

at::Tensor rms_norm(const at::Tensor& input, const MaybeTensor& weight, double eps,
                    std::optional<at::ScalarType> dtype) {
  const int64_t width = input.size(-1);
  TORCH_CHECK(!weight || weight->sizes().equals({width}), "polytrace: rows of ", width,
              " cannot have weights of ", weight->sizes());
  at::Tensor output =
      at::empty(input.sizes(), input.options().dtype(dtype.value_or(input.scalar_type())));
  Operands operands(output, width);
  const Operand source = operands.read_any(input.contiguous());
  const Operand scales = weight ? operands.read_any(weight->contiguous()) : Operand{};
  const RowTiling tiling{input.numel() / width, width, operands.pack()};
  operands.launch(
      RmsNorm{tiling, source, scales, static_cast<float>(eps), output.mutable_data_ptr()});
  return output;
}

at::Tensor rotary(at::TensorList parts, const at::Tensor& cosines, const at::Tensor& sines,
                  bool halves, int64_t dim, std::optional<at::ScalarType> dtype) {
  at::Tensor output = empty_in(ops::rotary_layout(parts, dim), parts[0], dtype);
  ops::for_each_rotated_part(parts, cosines, sines, dim, output, [&](const ops::RotatedPart& part) {
    const at::Tensor input = part.input.stride(3) == 1 ? part.input : part.input.contiguous();
    const at::IntArrayRef sizes = input.sizes();
    Operands operands(output, halves ? sizes[3] / 2 : sizes[3]);
    Rotary kernel{};
    const auto read = [&](const at::Tensor& tensor, Rotary::Strides& strides) {
      strides = {tensor.stride(0), tensor.stride(1), tensor.stride(2)};
      return operands.read_any(tensor, tensor.strides().slice(0, 3));
    };
    kernel.input = read(input, kernel.of_input);
    kernel.cosines = read(part.cosines, kernel.of_cosines).data;
    kernel.sines = read(part.sines, kernel.of_sines).data;
    read(part.output, kernel.of_output);
    kernel.output = part.output.mutable_data_ptr();
    kernel.inner_size = sizes[1];
    kernel.halves = halves;
    kernel.tiling = Tiling::of(sizes[0] * sizes[1], sizes[2], sizes[3], operands.pack());
    operands.launch(kernel);
  });
  return output;
}

at::Tensor fp8_linear(const at::Tensor& input, const at::Tensor& weight, const MaybeTensor& bias,
                      std::optional<at::ScalarType> dtype) {
  const auto round = [](const at::Tensor& matrix) {
    return quantize_rows(matrix, at::kFloat8_e4m3fn);
  };
  return ops::fp8_product(round, input, weight, bias, dtype.value_or(input.scalar_type()));
}

at::Tensor int8_linear(const at::Tensor& input, const at::Tensor& weight, const MaybeTensor& bias,
                       const MaybeTensor& residual, const MaybeTensor& /*scales*/,
                       const std::optional<std::vector<at::Tensor>>& /*operands*/,
                       std::string_view /*epilogue*/, at::ArrayRef<double> /*constants*/,
                       bool /*int8*/) {
  const auto [rows, row_scales] = round_to_int8(input.reshape({-1, input.size(-1)}));
  const auto [filters, filter_scales] = round_to_int8(weight);
  std::vector<at::Tensor> terms{at::_int_mm(rows, filters.t()), row_scales, filter_scales.t()};
  std::string formula = "ab*c*";
  for (const MaybeTensor& addend : {bias, residual}) {
    if (!addend) continue;
    formula += {static_cast<char>(ops::formula::kFirstInput + terms.size()), '+'};
    terms.push_back(addend->reshape({-1, weight.size(0)}));
  }
  return pointwise(terms, formula, {}, input.scalar_type())
      .unflatten(0, input.sizes().slice(0, input.dim() - 1));
}

}  // namespace polytrace::cuda
