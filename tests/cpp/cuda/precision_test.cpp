#include <ATen/ops/linear.h>

#include "tests/cpp/api/support.h"

namespace polytrace::testing {
namespace {

class Fp8 : public ApiTest {
 protected:
  const Tensor weight = at::randn({32, 64});
  const Tensor rows = at::randn({7, 64});
  const std::function<Tensor(const Tensor&)> layer = [this](const Tensor& x) {
    return at::linear(x, weight);
  };
};

TEST_F(Fp8, RoundsTheOperandsOfAReplay) {
  const auto fast = wrap(layer, {.precision = Precision::Fp8});
  const Tensor want = layer(rows);
  EXPECT_TRUE(at::equal(fast(rows), want));
  const auto error = (fast(rows).sub(want).norm() / want.norm()).item<double>();
  EXPECT_GT(error, 0.01);
  EXPECT_LT(error, 0.05);
  EXPECT_TRUE(counted(fast, {.replays = 1, .recordings = 1}));
}

TEST_F(Fp8, ContradictsExact) {
  EXPECT_THROW(wrap(layer, {.exact = true, .precision = Precision::Fp8}), std::invalid_argument);
}

}  // namespace
}  // namespace polytrace::testing
