// The driver itself, on CUDA's runtime and PyTorch's caching allocator.
//
// at::cuda::CUDAGraph is not used. In PyTorch 2.11 it puts the default generator into a capturing
// state, in which other threads cannot draw numbers and which outlasts a failed capture.
#include <ATen/cuda/CUDAContextLight.h>
#include <ATen/cuda/MemPool.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <mutex>

#include "backends/cuda/device.h"
#include "backends/cuda/driver.h"

namespace polytrace::cuda {
namespace {

namespace allocator = c10::cuda::CUDACachingAllocator;

template <auto destroy>
struct Destroy {
  void operator()(auto* handle) const { C10_CUDA_IGNORE_ERROR(destroy(handle)); }
};
using Event = std::unique_ptr<CUevent_st, Destroy<cudaEventDestroy>>;
using Recording = std::unique_ptr<CUgraph_st, Destroy<cudaGraphDestroy>>;
using Executable = std::unique_ptr<CUgraphExec_st, Destroy<cudaGraphExecDestroy>>;

std::mutex capture_mutex;

// Not one of PyTorch's, which it hands to several users at once. It is never destroyed, because
// the allocator remembers it. Needs `capture_mutex`, and the device to be current.
cudaStream_t capture_stream(c10::DeviceIndex device) {
  static std::map<c10::DeviceIndex, cudaStream_t> streams;
  cudaStream_t& stream = streams[device];
  if (stream == nullptr) C10_CUDA_CHECK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

// Later releases have to be told of a capture. Earlier ones infer it from the use of a pool.
void mark_capture(auto& cache, c10::DeviceIndex device, bool begins) {
  if constexpr (requires { cache.markCaptureBegin(device); }) {
    begins ? cache.markCaptureBegin(device) : cache.markCaptureEnd(device);
  }
}

// cuBLAS took its workspace from the capture's pool. Left in PyTorch's cache, it would keep that
// pool alive and be shared with the graphs of others. PyTorch 2.11 can clear only all streams'.
void forget_workspaces(cudaStream_t stream) {
  for (auto* cache : {&at::cuda::cublas_handle_stream_to_workspace(),
                      &at::cuda::cublaslt_handle_stream_to_workspace()}) {
    const std::scoped_lock lock(cache->mutex);
    std::erase_if(cache->map,
                  [&](const auto& entry) { return std::get<1>(entry.first) == stream; });
  }
}

class CudaCapture final : public Capture {
 public:
  CudaCapture(Executable executable, std::vector<at::Tensor> results, cudaEvent_t last_turn)
      : executable_(std::move(executable)), results_(std::move(results)), last_turn_(last_turn) {}

  ~CudaCapture() override {
    // The garbage collector may get here in the middle of someone else's capture.
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    C10_CUDA_IGNORE_ERROR(cudaThreadExchangeStreamCaptureMode(&mode));
    C10_CUDA_IGNORE_ERROR(cudaEventSynchronize(last_turn_));
    executable_.reset();
    C10_CUDA_IGNORE_ERROR(cudaThreadExchangeStreamCaptureMode(&mode));
  }

  const std::vector<at::Tensor>& launch() override {
    C10_CUDA_CHECK(cudaGraphLaunch(executable_.get(), c10::cuda::getCurrentCUDAStream()));
    return results_;
  }

 private:
  Executable executable_;
  std::vector<at::Tensor> results_;
  cudaEvent_t last_turn_;
};

class CudaPool final : public Pool {
 public:
  explicit CudaPool(c10::DeviceIndex device) : device_(device) {
    TORCH_CHECK(allocator::name() == "native" && allocator::isEnabled(),
                "PyTorch's own caching allocator is not in use");
    const c10::cuda::CUDAGuard on_device(device_);
    cudaEvent_t event = nullptr;
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    last_turn_.reset(event);
    allocator::createOrIncrefPool(device_, id_);
  }

  // PyTorch takes the memory back when it runs short, or on `empty_cache`.
  ~CudaPool() override { allocator::releasePool(device_, id_); }

  std::unique_ptr<Capture> capture(std::function<std::vector<at::Tensor>()> work) override {
    const std::scoped_lock lock(capture_mutex);
    const c10::cuda::CUDAGuard on_device(device_);
    // The pool cannot use what PyTorch has cached, and during a capture nothing can be freed.
    allocator::emptyCache();
    cudaStream_t stream = capture_stream(device_);
    const c10::cuda::CUDAStreamGuard on_stream(c10::cuda::getStreamFromExternal(stream, device_));

    allocator::beginAllocateToPool(device_, id_, [stream](cudaStream_t s) { return s == stream; });
    const auto leave_pool = c10::make_scope_exit([&] {
      allocator::endAllocateToPool(device_, id_);
      allocator::releasePool(device_, id_);
      forget_workspaces(stream);
    });

    std::vector<at::Tensor> results;
    const Recording recording = record(stream, [&] { results = work(); });
    cudaGraphExec_t made = nullptr;
    C10_CUDA_CHECK(cudaGraphInstantiateWithFlags(&made, recording.get(), 0));
    return std::make_unique<CudaCapture>(Executable(made), std::move(results), last_turn_.get());
  }

  void take_turn(c10::function_ref<void()> work) override {
    const c10::cuda::CUDAGuard on_device(device_);
    cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
    C10_CUDA_CHECK(cudaStreamWaitEvent(stream, last_turn_.get()));
    const auto end_turn = c10::make_scope_exit(
        [&] { C10_CUDA_CHECK_WARN(cudaEventRecord(last_turn_.get(), stream)); });
    work();
  }

  size_t bytes() const override {
    size_t total = 0;
    for (const auto& segment : allocator::snapshot(id_).segments) {
      if (segment.owner_private_pool_id == id_) total += segment.total_size;
    }
    return total;
  }

 private:
  Recording record(cudaStream_t stream, c10::function_ref<void()> work) const {
    C10_CUDA_CHECK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal));
    mark_capture(*allocator::get(), device_, true);
    std::exception_ptr failure;
    try {
      work();
    } catch (...) {
      failure = std::current_exception();
    }
    cudaGraph_t graph = nullptr;
    const cudaError_t status = cudaStreamEndCapture(stream, &graph);
    Recording recording(graph);
    mark_capture(*allocator::get(), device_, false);
    C10_CUDA_CLEAR_ERROR();  // or the next launch would report it as its own
    if (failure) std::rethrow_exception(failure);
    C10_CUDA_CHECK(status);
    return recording;
  }

  const c10::DeviceIndex device_;
  const c10::MempoolId_t id_ = at::cuda::MemPool::graph_pool_handle();
  Event last_turn_;
};

class CudaDriver final : public Driver {
 public:
  void check(c10::Device device) override {
    const c10::cuda::CUDAGuard on_device(device);
    C10_CUDA_CHECK(find_kernels());
  }

  void launch(c10::Device device, const Launch& launch) override {
    const c10::cuda::CUDAGuard on_device(device);
    C10_CUDA_CHECK(launch_on(c10::cuda::getCurrentCUDAStream(), launch));
  }

  std::shared_ptr<Pool> make_pool(c10::Device device) override {
    return std::make_shared<CudaPool>(device.index());
  }

  size_t memory_bytes(c10::Device device) override {
    return at::cuda::getDeviceProperties(device.index())->totalGlobalMem;
  }

  bool is_capturing(c10::Device device) override {
    const c10::cuda::CUDAGuard on_device(device);
    return c10::cuda::currentStreamCaptureStatusMayInitCtx() != c10::cuda::CaptureStatus::None;
  }
};

}  // namespace
}  // namespace polytrace::cuda

polytrace::cuda::Driver* polytrace_cuda_driver() {
  static auto* const driver = new polytrace::cuda::CudaDriver;
  return driver;
}
