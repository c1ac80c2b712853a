// What nvcc compiles.
#pragma once

#include <cuda_runtime_api.h>

#include "backends/cuda/launch.h"

namespace polytrace::cuda {

cudaError_t launch_on(cudaStream_t stream, const Launch& launch);

// Fails unless the build holds code that the current device can run.
cudaError_t find_kernels();

}  // namespace polytrace::cuda
