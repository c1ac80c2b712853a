#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_int_mm.h>

#include <string>

#include "backends/cpu/linear.h"
#include "backends/cpu/operands.h"
#include "backends/cpu/operators.h"
#include "backends/cpu/processor.h"
#include "backends/cpu/scratch.h"
#include "ops/element_of.h"
#include "ops/formula.h"
#include "ops/row_scales.h"

namespace polytrace::cpu::operators {
namespace {

// Puts an epilogue together: first what the layer itself adds to its sums, then the given formula.
class Steps {
 public:
  Steps(Target output, int64_t sample_rows, int64_t filters)
      : output_(output), sample_rows_(sample_rows), filters_(filters) {}

  // An input of the given formula. These come before all others.
  void add_operand(const at::Tensor& expanded) {
    const int64_t rank = expanded.dim();
    inputs_.push_back(
        {source_of(expanded), rank > 1 ? expanded.stride(-2) : 0, expanded.stride(-1)});
    sample_strides_.push_back(rank > 2 ? expanded.stride(0) : 0);
  }

  void combine(char operation, Source data, int64_t row_stride, int64_t column_stride) {
    if (!data) return;
    own_ += {static_cast<char>(ops::formula::kFirstInput + inputs_.size()), operation};
    inputs_.push_back({data, row_stride, column_stride});
    sample_strides_.push_back(sample_rows_ * row_stride);
  }

  Epilogue followed_by(std::string_view formula, at::ArrayRef<double> constants) {
    for (const char step : formula) {
      formula_ += step;
      if (step == ops::formula::kFirstInput) formula_ += own_;
    }
    return {formula_,
            {constants.data(), constants.size()},
            {inputs_.data(), inputs_.size()},
            {sample_strides_.data(), sample_strides_.size()},
            sample_rows_,
            output_,
            filters_};
  }

 private:
  Target output_;
  int64_t sample_rows_;
  int64_t filters_;
  std::string own_;
  std::string formula_;
  c10::SmallVector<Strided, ops::formula::kMostInputs> inputs_{Strided{}};
  c10::SmallVector<int64_t, ops::formula::kMostInputs> sample_strides_{0};
};

struct Layer {
  Source input;
  Weights weights;
  int64_t rows;
  int64_t depth;
  int64_t filters;
  const float* bias;
  Source residual;
  std::string_view formula = "a";
  at::ArrayRef<double> constants;
};

void multiply_floats(const Layer& layer, Steps& steps) {
  const Element weights = layer.weights.codes.type;
  const bool pairs = processor().bfloat16_pairs && layer.input.type == Element::kBFloat16 &&
                     (weights == Element::kBFloat16 || size_of(weights) == 1) &&
                     layer.depth % 2 == 0;
  const bool adds_residual = layer.input.is_float() && layer.formula.size() == 1;
  if (!adds_residual) steps.combine('+', layer.residual, layer.filters, 1);
  multiply({.rows = layer.rows,
            .depth = layer.depth,
            .filters = {0, layer.filters},
            .words = pairs ? Words::kBFloat16Pairs : Words::kFloats,
            .input = layer.input,
            .weights = layer.weights,
            .bias = layer.bias,
            .residual = adds_residual ? layer.residual.as<float>() : nullptr,
            .epilogue = steps.followed_by(layer.formula, layer.constants)});
}

// The weights are rounded a piece at a time, which is multiplied while it is cached.
void multiply_int8(const Layer& layer, Steps& steps) {
  constexpr int64_t kPieceBytes = 12 << 20;
  const int64_t depth = layer.depth;
  TORCH_CHECK(depth % ops::kRotatedColumns == 0 && depth <= ops::kMostInt8Depth,
              "polytrace: cannot multiply rows of ", depth, " in int8");
  const int64_t piece =
      even_piece(layer.filters, kPieceBytes / (depth + 4 * layer.rows) + 1, /*multiple=*/128);
  const at::Tensor rows = dense_empty({layer.rows, depth}, 1, at::kChar);
  const at::Tensor codes = dense_empty({piece, depth}, 1, at::kChar);
  const Scratch<float> row_scales(layer.rows);
  const Scratch<float> filter_scales(layer.filters);
  const bool quads = processor().int8_quads && !processor().int8_tiles;
  quantize_rows({layer.input, depth, depth}, {0, layer.rows}, depth,
                rows.mutable_data_ptr<int8_t>(), row_scales.data(), quads ? 128 : 0);
  steps.combine('*', row_scales.data(), 1, 0);
  steps.combine('*', filter_scales.data(), 0, 1);
  steps.combine('+', layer.bias, 0, 1);
  steps.combine('+', layer.residual, layer.filters, 1);
  const Epilogue epilogue = steps.followed_by(layer.formula, layer.constants);
  for (int64_t first = 0; first < layer.filters; first += piece) {
    const Range filters = Range{0, layer.filters}.piece(first, piece);
    quantize_rows(layer.weights, filters, depth, codes.mutable_data_ptr<int8_t>(),
                  filter_scales.data() + first);
    if (processor().int8_tiles) {
      at::Tensor sums = dense_empty({layer.rows, filters.count}, 1, at::kInt);
      at::_int_mm_out(sums, rows, codes.narrow(0, 0, filters.count).t());
      finish(epilogue, source_of(sums), layer.rows, filters);
    } else {
      multiply({.rows = layer.rows,
                .depth = depth,
                .filters = filters,
                .words = quads ? Words::kInt8Quads : Words::kInt16Pairs,
                .input = source_of(rows),
                .weights = {source_of(codes), depth, depth},
                .epilogue = epilogue});
    }
  }
}

}  // namespace

void mix_channels(Source pixels, const at::Tensor& weight, const OptionalTensor& bias,
                  Source residual, const at::Tensor& output) {
  const int64_t filters = weight.size(0);
  const int64_t depth = weight.size(1);
  const int64_t rows = output.numel() / filters;
  const Dense weights(weight, kChannels);
  const Dense biases(bias, "bias", {filters}, 0);
  Steps steps(target_of(output), rows, filters);
  multiply_floats(
      {pixels, {weights.data(), depth, depth}, rows, depth, filters, biases.floats(), residual},
      steps);
}

at::Tensor linear(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                  const OptionalTensor& residual, const OptionalTensor& scales,
                  const std::optional<std::vector<at::Tensor>>& operands, std::string_view epilogue,
                  at::ArrayRef<double> constants, bool int8) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  check_operand(input, "input", 1);
  const int64_t depth = input.size(-1);
  TORCH_CHECK(
      weight.dim() == 2 && weight.numel() > 0 && weight.numel() % depth == 0 &&
          (scales ? depth % weight.size(1) == 0 && scales->sizes().equals({weight.size(0), 1})
                  : depth == weight.size(1)),
      "polytrace: cannot multiply an input of ", input.sizes(), " by a weight of ", weight.sizes());
  const int64_t rows = input.numel() / depth;
  const int64_t filters = weight.numel() / depth;
  const at::DimVector sizes = with_last_size(input, filters);
  const Dense values(input, last(input));
  const Dense biases(bias, "bias", {filters}, 0);
  const Dense residuals(residual, "residual", sizes, last(input), input.scalar_type());
  at::Tensor output = dense_empty(sizes, last(input), input.scalar_type());

  std::optional<Dense> dense;
  at::Tensor blocks;
  Weights weights{.block = weight.size(1), .block_stride = weight.size(1)};
  if (scales || !ops::is_computed(weight.scalar_type())) {
    blocks = with_dense_rows(weight);
    weights.codes = source_of(blocks);
    weights.block_stride = blocks.stride(0);
  } else {
    weights.codes = dense.emplace(weight, 1).data();
  }
  if (scales) {
    check_operand(*scales, "scales", 2);
    weights.scales = source_of(*scales);
    weights.scale_stride = scales->stride(0);
  }

  Layer layer{values.data(), weights, rows, depth, filters, biases.floats(), residuals.data()};
  const at::TensorList others = operands ? *operands : at::TensorList();
  Steps steps(target_of(output), others.empty() || input.dim() < 3 ? rows : input.size(1), filters);
  if (!epilogue.empty()) {
    TORCH_CHECK(ops::formula::is_valid(epilogue, others.size() + 1, constants.size()) &&
                    ops::formula::fits_epilogue(epilogue, others.size(), input.dim()),
                "polytrace: ", epilogue, " is no epilogue for these operands");
    layer.formula = epilogue;
    layer.constants = constants;
    for (const at::Tensor& operand : others) {
      check_operand(operand, "an operand", 0);
      steps.add_operand(operand.expand(sizes));
    }
  }
  (int8 ? multiply_int8 : multiply_floats)(layer, steps);
  return output;
}

}  // namespace polytrace::cpu::operators
