// A run of pointwise operations on tensors that broadcast, as formula.h spells it.
#include <ATen/ExpandUtils.h>
#include <ATen/ScalarOps.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <c10/util/strides.h>
#include <torch/library.h>

#include "ops/formula.h"
#include "ops/references.h"

namespace polytrace::ops {
namespace {

at::Tensor apply_unary(char step, const at::Tensor& x) {
  switch (step) {
    case formula::kSquare:
      return x.square();
    case formula::kSilu:
      return at::silu(x);
    case formula::kSigmoid:
      return x.sigmoid();
    case formula::kRelu:
      return x.relu();
    case formula::kToBFloat16:
      return x.to(at::kBFloat16).to(x.dtype());
    case formula::kToFloat16:
      return x.to(at::kHalf).to(x.dtype());
    default:
      return at::gelu(x, step == formula::kGelu ? "none" : "tanh");
  }
}

}  // namespace

bool formula::is_valid(std::string_view formula, size_t inputs, size_t constants) {
  size_t depth = 0;
  size_t inputs_used = 0;
  for (const char step : formula) {
    if (const auto input = input_of(step)) {
      inputs_used = std::max(inputs_used, *input + 1);
      ++depth;
    } else if (step == kConstant) {
      if (constants-- == 0) return false;
      ++depth;
    } else if (kBinary.find(step) != kBinary.npos) {
      if (depth-- < 2) return false;
    } else if (depth == 0 || kUnary.find(step) == kUnary.npos) {
      return false;
    }
    if (depth > kMostDepth) return false;
  }
  return formula.size() > 1 && formula.size() <= kMostSteps && depth == 1 && constants == 0 &&
         inputs > 0 && inputs_used == inputs;
}

bool formula::fits_epilogue(std::string_view formula, size_t operands, int64_t rank) {
  constexpr size_t kOwnInputs = 5;  // the sums, two scales, the bias and the residual
  size_t depth = 0;
  for (const char step : formula) {
    if (input_of(step) || step == kConstant) ++depth;
    if (kBinary.find(step) != kBinary.npos) --depth;
    if (depth == kMostDepth) return false;
  }
  return operands + kOwnInputs <= kMostInputs && (operands == 0 || rank <= 3);
}

Layout formula_layout(at::TensorList inputs, std::string_view steps,
                      at::ArrayRef<double> constants) {
  TORCH_CHECK(formula::is_valid(steps, inputs.size(), constants.size()), "polytrace: ", steps,
              " is no formula for these operands");
  at::DimVector sizes;
  for (const at::Tensor& input : inputs) sizes = at::infer_size_dimvector(sizes, input.sizes());
  const auto model = std::ranges::find_if(inputs, [&](const at::Tensor& input) {
    return input.sizes().equals(sizes) && std::ranges::count(input.strides(), 0) == 0;
  });
  return {sizes, model == inputs.end()
                     ? at::DimVector(c10::contiguous_strides(sizes))
                     : at::DimVector(at::infer_dense_strides(sizes, model->strides()))};
}

at::Tensor pointwise(at::TensorList inputs, std::string_view steps, at::ArrayRef<double> constants,
                     std::optional<at::ScalarType> dtype) {
  formula_layout(inputs, steps, constants);
  std::vector<at::Tensor> stack;
  const double* constant = constants.begin();
  for (const char step : steps) {
    if (const auto input = formula::input_of(step)) {
      stack.push_back(widened(inputs[*input]));
    } else if (step == formula::kConstant) {
      stack.push_back(at::native::wrapped_scalar_tensor(*constant++));
    } else if (formula::kBinary.find(step) != formula::kBinary.npos) {
      const at::Tensor b = stack.back();
      stack.pop_back();
      at::Tensor& a = stack.back();
      a = step == '+' ? a.add(b) : step == '-' ? a.sub(b) : step == '*' ? a.mul(b) : a.div(b);
    } else {
      stack.back() = apply_unary(step, stack.back());
    }
  }
  return stack.back().to(dtype.value_or(inputs[0].scalar_type()));
}

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "pointwise(Tensor[] inputs, str formula, float[] constants, ScalarType? dtype=None) -> "
      "Tensor",
      &pointwise);
}

}  // namespace polytrace::ops
