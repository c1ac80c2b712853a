// A run of pointwise operations on tensors that broadcast, as formula.h spells it.
#include <ATen/ScalarOps.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/silu.h>
#include <torch/library.h>

#include "ops/formula.h"

namespace polytrace::ops {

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
    } else if (depth == 0 ||
               (step != kSilu && step != kGelu && step != kTanhGelu && step != kSquare)) {
      return false;
    }
    if (depth > kMostDepth) return false;
  }
  return formula.size() > 1 && depth == 1 && constants == 0 && inputs > 0 && inputs_used == inputs;
}

namespace {

at::Tensor pointwise(at::TensorList inputs, std::string_view steps,
                     at::ArrayRef<double> constants) {
  TORCH_CHECK(formula::is_valid(steps, inputs.size(), constants.size()), "polytrace: ", steps,
              " is no formula for these operands");
  std::vector<at::Tensor> stack;
  const double* constant = constants.begin();
  for (const char step : steps) {
    if (const auto input = formula::input_of(step)) {
      stack.push_back(inputs[*input]);
    } else if (step == formula::kConstant) {
      stack.push_back(at::native::wrapped_scalar_tensor(*constant++));
    } else if (formula::kBinary.find(step) != formula::kBinary.npos) {
      const at::Tensor b = stack.back();
      stack.pop_back();
      at::Tensor& a = stack.back();
      a = step == '+' ? a.add(b) : step == '-' ? a.sub(b) : step == '*' ? a.mul(b) : a.div(b);
    } else {
      at::Tensor& a = stack.back();
      a = step == formula::kSquare ? a.square()
          : step == formula::kSilu ? at::silu(a)
                                   : at::gelu(a, step == formula::kGelu ? "none" : "tanh");
    }
  }
  return stack.back();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def("pointwise(Tensor[] inputs, str formula, float[] constants) -> Tensor", &pointwise);
}

}  // namespace polytrace::ops
