#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <polytrace/polytrace.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/conv.h>

#include <cstdlib>
#include <ostream>

namespace polytrace::testing {

using at::Tensor;
using ::testing::HasSubstr;
using ::testing::Not;

// Seeded, without gradients, and away from the user's cache folder.
class ApiTest : public ::testing::Test {
 protected:
  ApiTest() {
    setenv("POLYTRACE_CACHE_DIR", "off", /*overwrite=*/1);
    unsetenv("POLYTRACE_DISABLE");
    at::manual_seed(0);
  }

 private:
  at::NoGradGuard no_grad_;
};

struct Calls {
  int64_t replays = 0, confirmations = 0, recordings = 0, fallbacks = 0;

  bool operator==(const Calls&) const = default;
  friend std::ostream& operator<<(std::ostream& out, const Calls& calls) {
    return out << calls.replays << " replays, " << calls.confirmations << " confirmations, "
               << calls.recordings << " recordings, " << calls.fallbacks << " fallbacks";
  }
};

template <class Callable>
::testing::AssertionResult counted(const Wrapped<Callable>& fast, const Calls& expected) {
  const Stats stats = fast.stats();
  if (Calls{stats.replays, stats.confirmations, stats.recordings, stats.fallbacks} == expected) {
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "expected " << expected << "\n" << fast.explain();
}

// The same metadata, and values within 1e-4 of eager's largest magnitude.
inline ::testing::AssertionResult matches(const Tensor& got, const Tensor& eager) {
  const auto describe = [](const Tensor& tensor) {
    return c10::str(tensor.dtype(), tensor.sizes(), " with strides ", tensor.strides());
  };
  if (describe(got) != describe(eager)) {
    return ::testing::AssertionFailure() << describe(got) << ", not " << describe(eager);
  }
  const auto error = (got - eager).abs().max().item<double>();
  if (error <= 1e-4 * eager.abs().max().item<double>()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << describe(got) << " is off by " << error;
}

inline Tensor image(int64_t height = 8, int64_t width = 8) {
  return at::randn({1, 4, height, width});
}

inline torch::nn::Conv2d small_convolution() {
  return torch::nn::Conv2d(torch::nn::Conv2dOptions(4, 4, 3).padding(1));
}

// A parameter, a buffer, a child, a training flag and a member that C++ cannot see.
struct ProbeImpl : torch::nn::Module {
  Tensor forward(const Tensor& x) {
    const Tensor y = conv(x) * gain + offset;
    return is_training() ? y.tanh() : y;
  }

  torch::nn::Conv2d conv = register_module("conv", small_convolution());
  Tensor offset = register_buffer("offset", at::randn({4, 1, 1}));
  double gain = 2;
};
TORCH_MODULE(Probe);

// Calls twice on a new image, so that the second call can be a replay.
template <class Fast>
void expect_like_eager(const Fast& fast, Probe& probe, at::ScalarType dtype = at::kFloat) {
  const Tensor x = image().to(dtype);
  const int64_t replays = fast.stats().replays;
  EXPECT_TRUE(matches(fast(x), probe(x)));
  EXPECT_TRUE(matches(fast(x), probe(x)));
  EXPECT_GT(fast.stats().replays, replays) << fast.explain();
}

}  // namespace polytrace::testing
