// The operators that CUDA tapes are rewritten to, known to the dispatcher as `polytrace::cuda_*`.
//
// They take float16, bfloat16 or float32 tensors of any strides, whose sizes the rewrites have
// checked. Weights are read afresh on every call. Images come back channels-last.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

namespace polytrace::cuda {

// A matrix in float8_e4m3fn, and the [rows, 1] float32 scales that it is to be multiplied by.
std::pair<at::Tensor, at::Tensor> quantize_rows(const at::Tensor& matrix);

}  // namespace polytrace::cuda
