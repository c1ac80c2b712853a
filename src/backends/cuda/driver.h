// All that polytrace asks of CUDA. The implementation is a library of its own, loaded on first
// use, so that only programs with CUDA tensors depend on CUDA's libraries.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <functional>
#include <memory>
#include <vector>

#include "backends/cuda/launch.h"

namespace polytrace::cuda {

// Destroying one waits for its launches.
class Capture {
 public:
  virtual ~Capture() = default;
  // On the current stream, in a turn of its pool. The results hold until the next turn.
  virtual const std::vector<at::Tensor>& launch() = 0;
};

// Memory that graphs on one device share, so only one of them may run at a time. It must outlive
// them, and does not shrink. The caller locks.
class Pool {
 public:
  virtual ~Pool() = default;
  // Records the launches that `work` makes. Throws if they cannot be recorded.
  virtual std::unique_ptr<Capture> capture(std::function<std::vector<at::Tensor>()> work) = 0;
  // What `work` puts on the current stream runs after all earlier turns, whatever their streams.
  virtual void take_turn(c10::function_ref<void()> work) = 0;
  virtual size_t bytes() const = 0;
};

class Driver {
 public:
  virtual ~Driver() = default;
  // Throws if the kernels cannot run there.
  virtual void check(c10::Device device) = 0;
  // On the device's current stream.
  virtual void launch(c10::Device device, const Launch& launch) = 0;
  virtual std::shared_ptr<Pool> make_pool(c10::Device device) = 0;
  virtual size_t memory_bytes(c10::Device device) = 0;
  // Whether the caller is capturing a graph of its own.
  virtual bool is_capturing(c10::Device device) = 0;
};

// Null for a device that is not CUDA's. Also null, with one warning, if it cannot be served.
Driver* driver_for(c10::Device device);

// For tests: `driver` serves CPU tensors from now on, unless it is null.
void serve_cpu_with(Driver* driver);

}  // namespace polytrace::cuda

// The library's one entry point.
extern "C" polytrace::cuda::Driver* polytrace_cuda_driver();
