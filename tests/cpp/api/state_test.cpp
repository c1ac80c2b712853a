// A change to a module shows in the next call, and replays go on.
#include "tests/cpp/api/support.h"

namespace polytrace::testing {
namespace {

class ModuleChanges : public ApiTest {
 protected:
  void SetUp() override { expect_like_eager(fast, probe); }

  Probe probe;
  decltype(wrap(probe)) fast = wrap(probe);
};

TEST_F(ModuleChanges, WeightsWrittenInPlace) {
  probe->conv->weight.normal_();
  probe->offset.add_(1);
  expect_like_eager(fast, probe);
  EXPECT_TRUE(counted(fast, {.replays = 3, .recordings = 1}));
}

TEST_F(ModuleChanges, WeightsWrittenThroughAPointer) {
  probe->conv->weight.data_ptr<float>()[4] += 1;
  expect_like_eager(fast, probe);
  EXPECT_TRUE(counted(fast, {.replays = 3, .recordings = 1}));
}

TEST_F(ModuleChanges, WeightsGivenOtherStorage) {
  probe->conv->weight.set_data(at::randn({4, 4, 3, 3}));
  expect_like_eager(fast, probe);
  EXPECT_EQ(fast.stats().recordings, 1);
  probe->conv->weight.set_data(at::randn({4, 4, 1, 1}));
  expect_like_eager(fast, probe);
}

TEST_F(ModuleChanges, AReplacedChildNeedsNoRecording) {
  probe->conv = probe->replace_module("conv", small_convolution());
  expect_like_eager(fast, probe);
  EXPECT_TRUE(counted(fast, {.replays = 3, .recordings = 1}));
}

TEST_F(ModuleChanges, ANewlyRegisteredBuffer) {
  probe->offset = probe->register_buffer("other_offset", at::randn({4, 1, 1}));
  expect_like_eager(fast, probe);
}

TEST_F(ModuleChanges, TheTrainingFlagThereAndBack) {
  probe->eval();
  expect_like_eager(fast, probe);
  probe->train();
  expect_like_eager(fast, probe);
  EXPECT_TRUE(counted(fast, {.replays = 4, .recordings = 2}));
}

TEST_F(ModuleChanges, AnotherType) {
  probe->to(at::kDouble);
  expect_like_eager(fast, probe, at::kDouble);
}

TEST_F(ModuleChanges, InferenceMode) {
  const c10::InferenceMode inference;
  expect_like_eager(fast, probe);
  EXPECT_TRUE(fast(image()).is_inference());
}

using Lifetime = ApiTest;

TEST_F(Lifetime, TheWrapperOwnsItsModuleAndFreesIt) {
  std::weak_ptr<ProbeImpl> module;
  {
    auto probe = std::make_shared<ProbeImpl>();
    module = probe;
    const auto fast = wrap(probe);
    probe.reset();
    fast(image());
    fast(image());
    EXPECT_TRUE(counted(fast, {.replays = 1, .recordings = 1}));
  }
  EXPECT_TRUE(module.expired());
}

}  // namespace
}  // namespace polytrace::testing
