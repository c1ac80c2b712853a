// warm and sweep, which find their sizes by themselves.
#include <polytrace/sweep.h>

#include "tests/cpp/api/support.h"

namespace polytrace::testing {
namespace {

class Sweep : public ApiTest {
 protected:
  static auto one_image(int64_t height, int64_t width) { return std::tuple(image(height, width)); }
  static bool is_rare(const Tensor& x) {
    return x.sym_size(2) % 40 == 37 && x.sym_size(3) % 25 == 19;
  }
};

TEST_F(Sweep, ReplaysEachBranch) {
  Probe probe;
  const auto fast = wrap([&](const Tensor& x) { return is_rare(x) ? -probe(x) : probe(x); });
  const CheckReport report = sweep(fast, one_image);
  report.assert_ok();
  EXPECT_THAT(report.sizes, ::testing::IsSupersetOf({Size(37, 18), Size(37, 19), Size(37, 20)}));
  EXPECT_GE(fast.stats().replays, std::ssize(report.sizes));
}

TEST_F(Sweep, FindsABranchThatIsWrongAtOneSizeInAThousand) {
  Probe probe;
  const auto planted = [&](const Tensor& x) { return is_rare(x) ? probe(x) + 1 : probe(x); };
  const CheckReport report = sweep(probe, one_image, {}, planted);
  EXPECT_THAT(report.wrong, ::testing::Contains(Size(37, 19)));
  EXPECT_THROW(report.assert_ok(), std::runtime_error);
}

TEST_F(Sweep, ASizeThatIsNotReplayedDoesNotPass) {
  const auto model = [](const Tensor& x) {
    return x.sym_size(2) % 2 == 0 ? x.relu() : x * x.sum().item<double>();
  };
  const CheckReport report = sweep(model, one_image, {{8, 8}, {9, 8}});
  EXPECT_EQ(report.not_replayed, std::vector{Size(9, 8)});
  EXPECT_THROW(report.assert_ok(), std::runtime_error);
}

TEST_F(Sweep, WarmTakesAnyAxesAndReportsWhatTheModelRejects) {
  const auto fast = wrap([](const Tensor& x) {
    TORCH_CHECK(x.sym_size(1) % 2 == 0, "tokens come in pairs");
    return x.sym_size(0) * x.sym_size(1) > 3000 ? x.relu() : x.tanh();
  });
  const auto inputs = [](int64_t height, int64_t width, int64_t batch) {
    return std::tuple(at::randn({batch, height * width}));
  };
  const std::vector<Hole> holes =
      warm(fast, inputs, Ranges{{"height", 8, 32}, {"width", 8, 32}, {"batch", 1, 4}});
  ASSERT_EQ(holes.size(), 1);
  EXPECT_EQ(holes[0].size, (Size{9, 9, 1}));
  EXPECT_EQ(holes[0].kind, Hole::Kind::Rejected);
  EXPECT_THAT(holes[0].reason, HasSubstr("tokens come in pairs"));
  EXPECT_EQ(fast.stats().graphs, 2);
  EXPECT_THAT([&] { warm(fast, inputs); },
              ::testing::ThrowsMessage<std::invalid_argument>(HasSubstr("give Ranges")));
}

}  // namespace
}  // namespace polytrace::testing
