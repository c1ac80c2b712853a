#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <algorithm>

#include "backends/cuda/device.h"

namespace polytrace::cuda {
namespace {

constexpr int64_t kWidestGrid = int64_t{1} << 30;

struct Types {
  using Float16 = __half;
  using BFloat16 = __nv_bfloat16;
  using Fp8 = __nv_fp8_e4m3;
};

template <class T, int N, class Kernel>
__global__ void __launch_bounds__(kThreads) run_block(const Kernel kernel, int64_t first_block) {
  __shared__ float shared[Kernel::kSharedFloats];
  const Thread thread{first_block + blockIdx.x, static_cast<int>(threadIdx.x), shared};
#pragma unroll
  for (int phase = 0; phase < Kernel::kPhases; ++phase) {
    if (phase > 0) __syncthreads();
    kernel.template run<T, N, Types>(phase, thread);
  }
}

struct Gpu : Types {
  cudaStream_t stream;

  template <class T, int N, class Kernel>
  void start(const Kernel& kernel) const {
    for (int64_t first = 0; first < kernel.blocks(); first += kWidestGrid) {
      const auto grid = static_cast<unsigned>(std::min(kernel.blocks() - first, kWidestGrid));
      run_block<T, N><<<grid, kThreads, 0, stream>>>(kernel, first);
    }
  }
};

}  // namespace

cudaError_t launch_on(cudaStream_t stream, const Launch& launch) {
  start(launch, Gpu{{}, stream});
  return cudaGetLastError();
}

cudaError_t find_kernels() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, run_block<float, 1, Geglu>);
}

}  // namespace polytrace::cuda
