// A CUDA driver for CPU tensors. Its graphs, like real ones, reuse their arguments and results.
#include <atomic>
#include <cstring>
#include <utility>

#include "backends/cuda/driver.h"
#include "tests/cpp/cuda/machine.h"

// Shared with the tests through ctypes.
struct Controls {
  int64_t memory_bytes;
  int64_t captures_fail;
  int64_t caller_captures;
  std::atomic<int64_t> graphs;
  std::atomic<int64_t> pools;
};
extern "C" {
Controls controls{};
}

namespace polytrace::cuda::test {
namespace {

using Work = std::function<std::vector<at::Tensor>()>;

class FakeCapture final : public Capture {
 public:
  FakeCapture(Work work, const bool& in_turn)
      : work_(std::move(work)), results_(work_()), in_turn_(in_turn) {
    for (const at::Tensor& result : results_) {
      std::memset(result.storage().mutable_data(), 0xff, result.storage().nbytes());
    }
    ++controls.graphs;
  }
  ~FakeCapture() override { --controls.graphs; }

  const std::vector<at::Tensor>& launch() override {
    TORCH_CHECK(in_turn_, "a launch outside a turn");
    const std::vector<at::Tensor> fresh = work_();
    for (size_t i = 0; i < fresh.size(); ++i) {
      const c10::Storage& storage = results_[i].storage();
      std::memcpy(storage.mutable_data(), fresh[i].storage().data(), storage.nbytes());
    }
    return results_;
  }

  size_t bytes() const { return results_[0].storage().nbytes(); }

 private:
  Work work_;
  std::vector<at::Tensor> results_;
  const bool& in_turn_;
};

// It grows by the first result of each capture.
class FakePool final : public Pool {
 public:
  FakePool() { ++controls.pools; }
  ~FakePool() override { --controls.pools; }

  std::unique_ptr<Capture> capture(Work work) override {
    TORCH_CHECK(!controls.captures_fail, "operation not permitted when stream is capturing");
    auto graph = std::make_unique<FakeCapture>(std::move(work), in_turn_);
    bytes_ += graph->bytes();
    return graph;
  }

  void take_turn(c10::function_ref<void()> work) override {
    TORCH_CHECK(!std::exchange(in_turn_, true), "two turns at once");
    work();
    in_turn_ = false;
  }

  size_t bytes() const override { return bytes_; }

 private:
  size_t bytes_ = 0;
  bool in_turn_ = false;
};

class Emulator final : public Driver {
 public:
  void check(c10::Device /*device*/) override {}
  void launch(c10::Device /*device*/, const Launch& launch) override { start(launch, Machine{}); }
  std::shared_ptr<Pool> make_pool(c10::Device /*device*/) override {
    return std::make_shared<FakePool>();
  }
  size_t memory_bytes(c10::Device /*device*/) override { return controls.memory_bytes; }
  bool is_capturing(c10::Device /*device*/) override { return controls.caller_captures != 0; }
};

}  // namespace

extern "C" void emulate(bool on) {
  static Emulator emulator;
  serve_cpu_with(on ? &emulator : nullptr);
}

}  // namespace polytrace::cuda::test
