#include "backends/cpu/operators.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>

#include "backends/cpu/arena.h"
#include "backends/cpu/processor.h"
#include "ops/int8_product.h"
#include "support.h"

namespace polytrace::cpu::test {
namespace {

using namespace operators;

constexpr double kTolerance = 2e-6;
constexpr double kEps = 1e-5;

class OperatorTest : public OnEveryTarget {
 protected:
  // Up to three short dimensions, then `last`.
  std::vector<int64_t> ending_in(int64_t last) {
    std::vector<int64_t> sizes(between(0, 3));
    std::ranges::generate(sizes, [&] { return between(1, 7); });
    sizes.push_back(last);
    return sizes;
  }

  void check_linear(std::vector<int64_t> sizes, int64_t features) {
    const at::Tensor input = in_any_layout(sizes);
    const at::Tensor weight = in_any_layout({features, sizes.back()});
    sizes.back() = features;
    const auto bias = maybe({features});
    const auto residual = maybe(sizes);
    at::Tensor expected = at::linear(wide(input), wide(weight), wide(bias));
    if (residual) expected += *residual;
    const at::Tensor result = linear(input, weight, bias, residual);
    EXPECT_TRUE(is_close(result, expected, kTolerance)) << input.sizes() << " to " << features;
    EXPECT_TRUE(result.is_contiguous() && lives_in_arena(result));
  }

  void check_group_norm(const at::Tensor& input, int64_t groups, double tolerance) {
    const auto weight = maybe({input.size(1)});
    const auto bias = maybe({input.size(1)});
    const at::Tensor affine = group_norm_affine(input, groups, weight, bias, kEps);
    const at::Tensor expected = at::group_norm(wide(input), groups, wide(weight), wide(bias), kEps);
    EXPECT_TRUE(is_close(reference_affine(input, affine, false), expected, tolerance))
        << input.sizes() << " with strides " << input.strides() << " in " << groups << " groups";
  }

  void check_attention(int64_t queries, int64_t keys, int64_t depth, int64_t width) {
    const int64_t batch = between(1, 2);
    const int64_t heads = between(1, 3);
    const at::Tensor query = in_any_layout({batch, heads, queries, depth});
    const at::Tensor key = in_any_layout({batch, heads, keys, depth});
    const at::Tensor value = in_any_layout({batch, heads, keys, width});
    const auto scale = coin() ? std::optional(-0.05) : std::nullopt;
    const at::Tensor expected =
        at::scaled_dot_product_attention(wide(query), wide(key), wide(value), {}, 0, false, scale);
    const at::Tensor result = attention(query, key, value, scale, /*unfused=*/false);
    EXPECT_TRUE(is_close(result, expected, kTolerance)) << query.sizes() << " to " << value.sizes();
    EXPECT_TRUE(result.transpose(1, 2).is_contiguous() && lives_in_arena(result));
  }

  // Every value at which an activation could misbehave, one to a row.
  at::Tensor extremes() {
    const std::array values{kNan,   kInfinity, -kInfinity, 3e38F, -3e38F, 1e20F,  -1e20F, 200.F,
                            -200.F, 88.5F,     -88.5F,     14.F,  -14.F,  1e-30F, 0.F};
    at::Tensor column = normal({std::ssize(values), 1});
    std::ranges::copy(values, column.data_ptr<float>());
    return column.repeat({1, 19});
  }
};

TEST_P(OperatorTest, LinearMatchesAten) {
  for (int trial = 0; trial < 50; ++trial) check_linear(ending_in(between(1, 70)), between(1, 140));
  for (int64_t rows = 1; rows <= 5; ++rows) check_linear({rows, between(256, 700)}, 300);
  check_linear({401, 40}, 600);
  check_linear({2, 7, 2700}, 70);
}

// Each path is taken whatever the processor, but for AVX-512's own instructions.
TEST_P(OperatorTest, LinearInBFloat16AndInt8MatchesAtenOnEveryPath) {
  const Processor real = processor();
  for (const int path : {0, 1, 2}) {
    processor().int8_tiles = path == 2;
    processor().int8_quads = path == 1 && (GetParam() > HWY_AVX3 || real.int8_quads);
    processor().bfloat16_pairs = path == 1 && (GetParam() > HWY_AVX3 || real.bfloat16_pairs);
    for (const auto [rows, depth, filters] :
         {std::array<int64_t, 3>{3, 512, 70}, {19, 64, 8}, {50, 2752, 40}, {391, 128, 801}}) {
      const at::Tensor input = normal({rows, depth}).to(at::kBFloat16);
      const at::Tensor weight = in_any_layout({filters, depth}).to(at::kBFloat16);
      const at::Tensor bias = normal({filters}).to(at::kBFloat16);
      const at::Tensor codes = weight.mul(20).to(at::kChar);
      for (const at::Tensor& matrix : {weight, codes}) {
        EXPECT_TRUE(is_close(linear(input, matrix, bias, {}),
                             at::linear(wide(input), wide(matrix), wide(bias)), 4e-3));
      }
      EXPECT_TRUE(is_close(linear(input.to(at::kFloat), weight, bias, {}, {}, {}, {}, {}, true),
                           ops::int8_product(input, weight) + bias, 2e-3));
    }
  }
  processor() = real;
}

TEST_P(OperatorTest, EveryValueOf8Or16BitsIsWidenedAndRoundedAsInAten) {
  const at::Tensor patterns = at::arange(-(1 << 15), 1 << 15).to(at::kShort);
  const auto is_same = [](const at::Tensor& a, const at::Tensor& b) {
    return wide(a).allclose(wide(b), 0, 0, /*equal_nan=*/true);
  };
  for (const at::ScalarType dtype : {at::kBFloat16, at::kHalf}) {
    const at::Tensor all = patterns.view(dtype);
    for (const double factor : {1.0, 1.5, 1.00390625}) {
      EXPECT_TRUE(
          is_same(pointwise(all, "a#*", factor, {}), all.to(at::kFloat).mul(factor).to(dtype)));
    }
  }
  const at::Tensor eights = patterns.narrow(0, 0, 256).to(at::kChar).view(at::kFloat8_e4m3fn);
  const at::Tensor one = normal({1}).fill_(1);
  EXPECT_TRUE(is_same(linear(one, eights.unsqueeze(1), {}, {}), eights));
}

TEST_P(OperatorTest, LinearKeepsNanAndInfinityInTheirRowsAndColumns) {
  const at::Tensor input = normal({9, 13});
  const at::Tensor weight = normal({11, 13});
  input[2][12].fill_(kNan);
  input[7][0].fill_(kInfinity);
  weight[10][5].fill_(-kInfinity);
  EXPECT_TRUE(
      is_close(linear(input, weight, {}, {}), at::linear(wide(input), wide(weight)), kTolerance));
}

TEST_P(OperatorTest, GroupNormMatchesAten) {
  for (int trial = 0; trial < 40; ++trial) {
    const int64_t groups = between(1, 5);
    std::vector<int64_t> sizes = ending_in(between(8, 12));
    sizes.insert(sizes.begin(), {between(1, 3), groups * between(1, 9)});
    check_group_norm(in_any_layout(sizes), groups, kTolerance);
  }
  check_group_norm(normal({2, 6, 150, 157}), 2, kTolerance);
  check_group_norm(normal({2, 150, 157, 10}).movedim(-1, 1), 2, kTolerance);
}

TEST_P(OperatorTest, GroupNormKeepsTheVarianceUnderALargeMean) {
  const at::Tensor values = normal({1, 12, 90, 91}) + 1e4;
  const at::Tensor expected =
      (wide(values).view({1, -1}).var(at::IntArrayRef{1}, false) + kEps).rsqrt();
  for (const auto format : {at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}) {
    const at::Tensor scales = group_norm_affine(values.contiguous(format), 1, {}, {}, kEps)[0][0];
    EXPECT_TRUE(is_close(scales, expected.expand(12), kTolerance));
  }
}

TEST_P(OperatorTest, GroupNormSpoilsOnlyTheGroupThatIsNotFinite) {
  for (const float value : {kNan, kInfinity}) {
    for (const int64_t pixel : {0, 76}) {
      const at::Tensor input = in_any_layout({2, 6, 77});
      input[1][3][pixel].fill_(value);
      check_group_norm(input, 3, kTolerance);
    }
  }
}

TEST_P(OperatorTest, ApplyAffineMatchesAten) {
  for (int trial = 0; trial < 30; ++trial) {
    std::vector<int64_t> sizes = ending_in(one_of({1, 5, 131}));
    sizes.insert(sizes.begin(), {between(1, 3), between(1, 40)});
    const at::Tensor input = in_any_layout(sizes);
    const at::Tensor affine = in_any_layout({sizes[0], 2, sizes[1]});
    const bool silu = coin();
    const at::Tensor result = apply_affine(input, affine, silu);
    EXPECT_TRUE(is_close(result, reference_affine(input, affine, silu), kTolerance));
    EXPECT_TRUE(result.movedim(1, -1).is_contiguous());
  }
}

TEST_P(OperatorTest, LayerNormMatchesAtenEvenUnderALargeMean) {
  for (int trial = 0; trial < 40; ++trial) {
    const int64_t width = one_of({3, 16, 24, 37, 1280});
    const at::Tensor input = in_any_layout(ending_in(width)).add_(one_of({0, 1000}));
    if (input.numel() > width) input.select(0, 0).select(-1, 1).fill_(coin() ? kNan : kInfinity);
    const auto weight = maybe({width});
    const auto bias = maybe({width});
    const at::Tensor expected =
        at::layer_norm(wide(input), {width}, wide(weight), wide(bias), kEps);
    EXPECT_TRUE(is_close(layer_norm(input, weight, bias, kEps), expected, kTolerance))
        << input.sizes();
  }
}

TEST_P(OperatorTest, AttentionMatchesAten) {
  for (int trial = 0; trial < 40; ++trial) {
    check_attention(between(1, 80), between(1, 80), between(1, 50), between(1, 50));
  }
  check_attention(301, 523, 40, 40);
  check_attention(129, 200, 512, 520);
}

TEST_P(OperatorTest, AttentionInBFloat16PairsIsAsNearAsAten) {
  const Processor real = processor();
  if (GetParam() <= HWY_AVX3 && !real.bfloat16_pairs) GTEST_SKIP() << "no such instruction";
  processor().bfloat16_pairs = true;
  for (int trial = 0; trial < 24; ++trial) {
    const int64_t width = 2 * between(4, 40);
    const int64_t keys = between(2, 420);
    const at::Tensor query = normal({2, 2, between(30, 140), width}).to(at::kBFloat16);
    const at::Tensor key = normal({2, 2, keys, width}).to(at::kBFloat16);
    const at::Tensor value = normal({2, 2, keys, width}).to(at::kBFloat16);
    const double scale = std::array{0.1, -0.3, 1.5, 0.02}[trial % 4];
    const bool causal = trial % 3 == 1 && scale > 0;
    std::optional<at::Tensor> mask;
    if (trial % 3 == 2) mask = normal({2, 1, 1, keys}).to(at::kBFloat16);
    const at::Tensor expected = at::scaled_dot_product_attention(
        wide(query), wide(key), wide(value), wide(mask), 0, causal, scale);
    const auto error = [&](const at::Tensor& result) {
      return (result - expected).norm().item<double>();
    };
    const at::Tensor result = attention(query, key, value, scale, /*unfused=*/false, mask, causal);
    EXPECT_TRUE(lives_in_arena(result));
    EXPECT_LE(error(result), 1.1 * error(at::scaled_dot_product_attention(query, key, value, mask,
                                                                          0, causal, scale)))
        << trial;
  }
  processor() = real;
}

TEST_P(OperatorTest, AttentionFollowsScoresThatRiseFromBlockToBlock) {
  const at::Tensor query = normal({1, 1, 20, 1}).sign();
  const at::Tensor key = normal({1, 1, 700, 1}).abs().cumsum(2).sub(500);
  const at::Tensor value = normal({1, 1, 700, 5});
  const at::Tensor expected = at::scaled_dot_product_attention(wide(query), wide(key), wide(value));
  const at::Tensor result = attention(query, key, value, {}, /*unfused=*/false);
  // A float holds a score of 500 to 3e-5.
  EXPECT_TRUE(is_close(result, expected, 3e-5) && lives_in_arena(result));
}

TEST_P(OperatorTest, AttentionIsRightOnBothSidesOfTheBoundOnItsScores) {
  for (const double size : {1.0, 4.5, 4.6, 7.0}) {
    const at::Tensor query = normal({1, 1, 40, 1}).sign().mul(size);
    const at::Tensor key = normal({1, 1, 500, 1}).mul(0.01).sub(size);
    const at::Tensor value = normal({1, 1, 500, 5}).add(1).mul(1e-20);
    const at::Tensor expected =
        at::scaled_dot_product_attention(wide(query), wide(key), wide(value));
    EXPECT_TRUE(is_close(attention(query, key, value, {}, /*unfused=*/false), expected, 1e-5));
  }
}

TEST_P(OperatorTest, AttentionLeavesNanAndInfinityToAten) {
  for (const float odd : {kNan, kInfinity, -kInfinity}) {
    for (int64_t spoiled = 0; spoiled < 3; ++spoiled) {
      const at::Tensor all = normal({3, 1, 2, 21, 8});
      all[spoiled][0][1][20][3].fill_(odd);
      EXPECT_TRUE(is_close(attention(all[0], all[1], all[2], {}, /*unfused=*/false),
                           at::scaled_dot_product_attention(all[0], all[1], all[2]), 0));
    }
  }
}

TEST_P(OperatorTest, GegluMatchesAten) {
  for (int trial = 0; trial < 30; ++trial) {
    const at::Tensor input = in_any_layout(ending_in(2 * one_of({7, 16, 45, 640}))).mul_(3);
    const auto halves = wide(input).chunk(2, -1);
    EXPECT_TRUE(is_close(geglu(input), halves[0] * at::gelu(halves[1]), kTolerance));
  }
}

TEST_P(OperatorTest, ActivationsTreatExtremesAsAtenDoes) {
  const at::Tensor values = extremes();
  const at::Tensor gated = values.repeat({1, 2});
  gated.narrow(1, 0, 19).fill_(1);
  EXPECT_TRUE(wide(geglu(gated)).allclose(at::gelu(wide(values)), kTolerance, 1e-35, true));

  const at::Tensor identity = values.new_zeros({1, 2, 19});
  identity[0][0].fill_(1);
  const at::Tensor image = values.t().unsqueeze(0);
  EXPECT_TRUE(wide(apply_affine(image, identity, true))
                  .allclose(at::silu(wide(image)), kTolerance, 1e-35, true));
}

POLYTRACE_ON_EVERY_TARGET(OperatorTest);

TEST(Operators, SeeAWeightThatChanged) {
  const at::Tensor input = at::randn({3, 8});
  const at::Tensor weight = at::randn({5, 8});
  const at::Tensor before = linear(input, weight, {}, {});
  weight.mul_(2);
  EXPECT_TRUE(linear(input, weight, {}, {}).equal(before * 2));
}

TEST(Operators, NameWhatTheyRefuse) {
  const auto refuses = [](const char* text) {
    return testing::ThrowsMessage<c10::Error>(testing::HasSubstr(text));
  };
  const at::Tensor x = at::randn({1, 4, 5, 5});
  const at::Tensor weight = at::randn({2, 4, 3, 3});
  const auto convolving = [&](const std::vector<int64_t>& stride,
                              const std::vector<int64_t>& padding,
                              const std::vector<int64_t>& upsampled) {
    return [=] { return conv2d(x, weight, {}, stride, padding, {}, false, upsampled, {}, x); };
  };
  EXPECT_THAT(convolving({1}, {1, 1, 1, 1}, {}), refuses("2 strides"));
  EXPECT_THAT(convolving({1, 0}, {1, 1, 1, 1}, {}), refuses("stride must be positive"));
  EXPECT_THAT(convolving({1, 1}, {1, -1, 1, 1}, {}), refuses("padding must be"));
  EXPECT_THAT(convolving({1, 1}, {1, 1, 1, 1}, {11, 10}), refuses("at most twice"));
  EXPECT_THAT(convolving({1, 1}, {0, 0, 0, 0}, {2, 10}), refuses("does not fit"));
  EXPECT_THAT(convolving({1, 1}, {1, 1, 1, 1}, {}),
              refuses("residual must have sizes [1, 2, 5, 5]"));
  EXPECT_THAT([&] { return linear(x, weight[0][0], {}, {}); }, refuses("cannot multiply"));
  EXPECT_THAT([&] { return group_norm_affine(x, 3, {}, {}, kEps); }, refuses("into 3 groups"));
  EXPECT_THAT([&] { return apply_affine(x, x, false); }, refuses("affine must have sizes"));
  EXPECT_THAT([&] { return layer_norm(x, x, {}, kEps); }, refuses("weight must have sizes [5]"));
  EXPECT_THAT([&] { return geglu(x); }, refuses("even last size"));
  EXPECT_THAT([&] { return geglu(wide(x)); }, refuses("float32"));
  EXPECT_THAT([&] { return geglu(x.narrow(0, 0, 0)); }, refuses("is empty"));
}

}  // namespace
}  // namespace polytrace::cpu::test
