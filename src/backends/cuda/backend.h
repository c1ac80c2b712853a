// CUDA's kernels, for float16, bfloat16 and float32. Convolutions stay with cuDNN, and images come
// back channels-last.
#pragma once

#include "ops/backend.h"

namespace polytrace::cuda {

// For the devices that have a driver.
const ops::Backend& backend();

}  // namespace polytrace::cuda
