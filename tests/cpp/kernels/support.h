// What the kernels' tests share: seeded inputs, comparisons and a sweep over instruction sets.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/randn.h>
#include <gmock/gmock.h>
#include <hwy/targets.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <optional>
#include <random>
#include <vector>

namespace polytrace::cpu::test {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Runs each test once for every instruction set that was compiled and that this CPU has.
class OnEveryTarget : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }

  int64_t between(int64_t low, int64_t high) {
    return std::uniform_int_distribution<int64_t>(low, high)(engine_);
  }
  int64_t one_of(std::initializer_list<int64_t> choices) {
    return choices.begin()[between(0, std::ssize(choices) - 1)];
  }
  bool coin() { return between(0, 1) == 1; }

  at::Tensor normal(at::IntArrayRef sizes) { return at::randn(sizes, generator_); }

  // Normal values, contiguous, channels-last, with the dimensions in any order, or with gaps.
  at::Tensor in_any_layout(at::IntArrayRef sizes) {
    at::Tensor values = normal(sizes);
    std::vector<int64_t> order(sizes.size());
    std::iota(order.begin(), order.end(), 0);
    switch (sizes.size() < 2 ? one_of({0, 3}) : between(0, 3)) {
      case 0:
        return values;
      case 1:
        return values.movedim(1, -1).contiguous().movedim(-1, 1);
      case 2: {
        const std::vector<int64_t> sorted = order;
        std::ranges::shuffle(order, engine_);
        return values.permute(order).contiguous().movedim(sorted, order);
      }
      default:
        return values.repeat_interleave(2, -1).slice(-1, 1, std::nullopt, 2);
    }
  }

  std::optional<at::Tensor> maybe(at::IntArrayRef sizes) {
    return coin() ? std::optional(in_any_layout(sizes)) : std::nullopt;
  }

 private:
  std::mt19937_64 engine_{7};  // NOLINT(bugprone-random-generator-seed): repeatable on purpose
  at::Generator generator_ = at::detail::createCPUGenerator(7);
};

#define POLYTRACE_ON_EVERY_TARGET(suite)                                                    \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::ValuesIn(hwy::SupportedAndGeneratedTargets()), \
                           [](const auto& target) { return hwy::TargetName(target.param); })

inline at::Tensor wide(const at::Tensor& tensor) { return tensor.to(at::kDouble); }

inline std::optional<at::Tensor> wide(const std::optional<at::Tensor>& tensor) {
  return tensor.has_value() ? std::optional(wide(*tensor)) : std::nullopt;
}

// Values that are not finite must be the same, and the others within `tolerance` of the largest.
inline testing::AssertionResult is_close(const at::Tensor& actual, const at::Tensor& expected,
                                         double tolerance) {
  if (actual.sizes() != expected.sizes()) {
    return testing::AssertionFailure()
           << "sizes " << actual.sizes() << ", not " << expected.sizes();
  }
  if (!actual.isnan().equal(expected.isnan()) || !actual.isposinf().equal(expected.isposinf()) ||
      !actual.isneginf().equal(expected.isneginf())) {
    return testing::AssertionFailure() << "NaN or infinity in other places";
  }
  const at::Tensor finite = wide(expected).nan_to_num(0, 0, 0);
  const auto error = (wide(actual).nan_to_num(0, 0, 0) - finite).abs().max().item<double>();
  const auto largest = finite.abs().max().item<double>();
  if (error <= tolerance * largest) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "off by " << error / largest << " of the largest value";
}

// `apply_affine` in double precision.
inline at::Tensor reference_affine(const at::Tensor& input, const at::Tensor& affine, bool silu) {
  const at::Tensor map = wide(affine).unsqueeze(-1);
  const at::Tensor result = wide(input).flatten(2) * map.select(1, 0) + map.select(1, 1);
  return (silu ? result * result.sigmoid() : result).reshape(input.sizes());
}

}  // namespace polytrace::cpu::test
