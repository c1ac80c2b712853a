// Many threads, and more sizes and states than the cache holds.
#include <thread>

#include "runtime/limits.h"
#include "tests/cpp/api/support.h"

namespace polytrace::testing {
namespace {

namespace limits = runtime::limits;
using Resources = ApiTest;

TEST_F(Resources, ThreadsShareOneWrapper) {
  constexpr int kThreads = 4;
  constexpr int kCalls = 40;
  Probe probe;
  const auto fast = wrap(probe);
  std::vector<std::jthread> threads(kThreads);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      const at::NoGradGuard no_grad;
      for (int call = 0; call < kCalls; ++call) {
        const Tensor x = image(4 + call % 5, 4 + call % 3);
        EXPECT_TRUE(matches(fast(x), probe(x)));
      }
    });
  }
  threads.clear();
  const Stats stats = fast.stats();
  EXPECT_EQ(stats.replays + stats.confirmations + stats.recordings, kThreads * kCalls);
  EXPECT_GE(stats.replays, kThreads * (kCalls - 1)) << fast.explain();
  EXPECT_EQ(stats.graphs, 1);
}

TEST_F(Resources, MoreSizesThanBindingsNeedOneRecording) {
  constexpr int64_t kSizes = limits::kBindings + 10;
  Probe probe;
  const auto fast = wrap(probe);
  for (int64_t call = 0; call < 2 * kSizes; ++call) {
    const Tensor x = image(2 + call % kSizes, 3);
    EXPECT_TRUE(matches(fast(x), probe(x)));
  }
  EXPECT_TRUE(counted(fast, {.replays = 2 * kSizes - 1, .recordings = 1}));
}

TEST_F(Resources, TheLeastRecentlyUsedSpecializationGoesFirst) {
  constexpr int64_t kSizes = limits::kSpecializations + 10;
  const auto model = [](const Tensor& x) { return x.roll(x.size(0) - 1); };
  const auto fast = wrap(model);
  const auto check = [&](int64_t size) {
    const Tensor x = at::randn({size});
    EXPECT_TRUE(matches(fast(x), model(x)));
  };
  constexpr int64_t kFavourite = 2;
  for (int64_t size = kFavourite; size < kFavourite + kSizes; ++size) {
    check(size);
    check(kFavourite);
  }
  EXPECT_TRUE(counted(fast, {.replays = kSizes, .recordings = kSizes}));
  EXPECT_LE(fast.stats().graphs, limits::kSpecializations);
  check(kFavourite + 1);
  EXPECT_TRUE(counted(fast, {.replays = kSizes, .recordings = kSizes + 1}));
}

TEST_F(Resources, OldWeightsAreLetGo) {
  Probe probe;
  const auto fast = wrap(probe);
  const c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> first(
      probe->conv->weight.getIntrusivePtr());
  for (size_t state = 0; state <= limits::kStates; ++state) {
    expect_like_eager(fast, probe);
    probe->conv = probe->replace_module("conv", small_convolution());
  }
  EXPECT_TRUE(first.expired());
  EXPECT_EQ(fast.stats().recordings, 1);
}

}  // namespace
}  // namespace polytrace::testing
