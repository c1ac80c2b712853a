#include "backends/cpu/convolution.h"

#include <ATen/Parallel.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/conv2d.h>

#include <array>
#include <thread>

#include "backends/cpu/algorithms.h"
#include "backends/cpu/arena.h"
#include "backends/cpu/operators.h"
#include "backends/cpu/processor.h"
#include "support.h"

namespace polytrace::cpu::test {
namespace {

using namespace operators;

using cpu::Algorithm;

constexpr double kTolerance = 5e-6;
constexpr double kWindowTolerance = 1e-5;
constexpr std::array kAlgorithms{Algorithm::kDirect, Algorithm::kWinograd2x2,
                                 Algorithm::kWinograd4x4, Algorithm::kWinogradUpsampled};

// The arguments of `conv2d`.
struct Layer {
  at::Tensor input;
  at::Tensor weight;
  std::optional<at::Tensor> bias;
  std::vector<int64_t> stride{1, 1};
  std::vector<int64_t> padding{1, 1, 1, 1};
  std::optional<at::Tensor> affine;
  bool silu = false;
  std::vector<int64_t> upsampled;
  std::optional<at::Tensor> sample_bias;
  std::optional<at::Tensor> residual;

  [[nodiscard]] cpu::Axis axis(int64_t dim) const {
    const int64_t image = upsampled.empty() ? input.size(2 + dim) : upsampled[dim];
    const int64_t room = image + padding[2 * dim] + padding[2 * dim + 1] - weight.size(2 + dim);
    return {input.size(2 + dim),  image,
            weight.size(2 + dim), stride[dim],
            padding[2 * dim],     room < 0 ? 0 : room / stride[dim] + 1};
  }

  [[nodiscard]] cpu::Convolution sizes() const {
    return {input.size(0),      input.size(1), weight.size(0), axis(0), axis(1),
            !upsampled.empty(), silu};
  }

  [[nodiscard]] std::vector<int64_t> output_sizes() const {
    return {input.size(0), weight.size(0), axis(0).output, axis(1).output};
  }

  [[nodiscard]] at::Tensor reference() const {
    at::Tensor x = affine ? reference_affine(input, *affine, silu) : wide(input);
    for (int64_t dim = 0; dim < std::ssize(upsampled); ++dim) {
      x = x.repeat_interleave(2, 2 + dim).narrow(2 + dim, 0, upsampled[dim]);
    }
    x = at::constant_pad_nd(x, {padding[2], padding[3], padding[0], padding[1]});
    x = at::conv2d(x, wide(weight), wide(bias), stride);
    if (sample_bias) x += *sample_bias;
    if (residual) x += *residual;
    return x;
  }

  [[nodiscard]] at::Tensor run() const {
    return conv2d(input, weight, bias, stride, padding, affine, silu, upsampled, sample_bias,
                  residual);
  }

  // Lays the operands out for the kernels, and returns what `kernel` wrote.
  at::Tensor run_kernel(const std::function<void(const cpu::Convolution&)>& kernel) const {
    std::vector<at::Tensor> copies;
    const auto data = [&](const std::optional<at::Tensor>& tensor, bool channels_last) {
      if (!tensor) return static_cast<float*>(nullptr);
      copies.push_back((channels_last ? tensor->movedim(1, -1) : *tensor).contiguous());
      return copies.back().data_ptr<float>();
    };
    cpu::Convolution conv = sizes();
    conv.weight_channels_last = weight.stride(1) == 1;
    conv.input = data(input, true);
    conv.weight = data(weight, conv.weight_channels_last);
    conv.affine = data(affine, false);
    conv.bias = data(bias, false);
    conv.sample_bias = data(sample_bias, false);
    conv.sample_bias_stride = sample_bias && sample_bias->size(0) > 1 ? conv.filters : 0;
    conv.residual = data(residual, true);
    conv.output = data(input.new_full(output_sizes(), kNan), true);
    kernel(conv);
    return copies.back().movedim(-1, 1);
  }

  [[nodiscard]] at::Tensor run(Algorithm algorithm) const {
    return run_kernel([&](const cpu::Convolution& conv) { cpu::convolve(conv, algorithm); });
  }

  [[nodiscard]] cpu::Doubts doubts(Algorithm algorithm) const {
    cpu::Doubts found;
    run_kernel(
        [&](const cpu::Convolution& conv) { found = cpu::convolve_by_winograd(conv, algorithm); });
    return found;
  }

  // For each output, the sum of the magnitudes of its terms.
  [[nodiscard]] at::Tensor magnitudes() const {
    const auto magnitude = [](const std::optional<at::Tensor>& tensor) {
      return tensor ? std::optional(tensor->abs()) : std::nullopt;
    };
    const at::Tensor pixels = affine ? reference_affine(input, *affine, silu) : input;
    return Layer{pixels.abs(),
                 weight.abs(),
                 magnitude(bias),
                 stride,
                 padding,
                 std::nullopt,
                 false,
                 upsampled,
                 magnitude(sample_bias),
                 magnitude(residual)}
        .reference();
  }

  // Calls `expect(result)` for each algorithm that applies.
  void for_each_result(const std::function<void(const at::Tensor&)>& expect) const {
    for (const Algorithm algorithm : kAlgorithms) {
      SCOPED_TRACE(c10::str("algorithm ", static_cast<int>(algorithm), ", upsampled ", upsampled));
      if (cpu::applies(algorithm, sizes())) expect(run(algorithm));
    }
  }

  void check_each_window() const {
    const at::Tensor expected = reference();
    const at::Tensor scale = magnitudes().clamp_min(1e-300);
    for_each_result([&](const at::Tensor& result) {
      EXPECT_LE(((result - expected).abs() / scale).max().item<double>(), kWindowTolerance);
    });
  }

  [[nodiscard]] Layer doubled() const {
    Layer layer = *this;
    layer.upsampled = {2 * input.size(2), 2 * input.size(3)};
    return layer;
  }

  // Holds the operator and every algorithm that applies against the reference.
  void check() const {
    SCOPED_TRACE(c10::str("input ", input.sizes(), ", weight ", weight.sizes(), ", stride ", stride,
                          ", padding ", padding, ", upsampled ", upsampled));
    const at::Tensor expected = reference();
    const at::Tensor result = run();
    EXPECT_TRUE(is_close(result, expected, kTolerance));
    EXPECT_TRUE(result.is_contiguous(at::MemoryFormat::ChannelsLast));
    for (const Algorithm algorithm : kAlgorithms) {
      if (!cpu::applies(algorithm, sizes())) continue;
      EXPECT_TRUE(is_close(run(algorithm), expected, kTolerance))
          << "algorithm " << static_cast<int>(algorithm);
    }
  }
};

class ConvolutionTest : public OnEveryTarget {
 protected:
  Layer plain(int64_t batch, int64_t channels, int64_t filters, int64_t height, int64_t width) {
    return {in_any_layout({batch, channels, height, width}),
            in_any_layout({filters, channels, 3, 3})};
  }

  Layer with_options(Layer layer) {
    const int64_t batch = layer.input.size(0);
    const int64_t filters = layer.weight.size(0);
    layer.bias = maybe({filters});
    layer.affine = maybe({batch, 2, layer.input.size(1)});
    layer.silu = layer.affine && coin();
    layer.sample_bias = maybe({one_of({1, batch}), filters, 1, 1});
    layer.residual = maybe(layer.output_sizes());
    return layer;
  }

  void check_random_layers(int count, const std::function<void(Layer&)>& reshape) {
    while (count > 0) {
      Layer layer = plain(between(1, 3), one_of({1, 3, 4, 5, 16, 23, 40}),
                          one_of({2, 3, 8, 16, 21, 32, 48, 70}), between(1, 9), between(1, 9));
      if (coin()) {
        layer.upsampled = {2 * layer.input.size(2) - one_of({0, 0, 1}),
                           2 * layer.input.size(3) - one_of({0, 0, 1})};
      }
      if (coin()) std::ranges::generate(layer.padding, [&] { return one_of({0, 1, 1, 2, 5}); });
      reshape(layer);
      if (layer.sizes().output_pixels() == 0) continue;
      with_options(layer).check();
      --count;
    }
  }
};

TEST_P(ConvolutionTest, ThreeByThreeMatchesAten) {
  check_random_layers(50, [](Layer& /*layer*/) {});
}

TEST_P(ConvolutionTest, AnyKernelAndStrideMatchesAten) {
  check_random_layers(50, [&](Layer& layer) {
    layer.weight = in_any_layout({layer.weight.size(0), layer.weight.size(1),
                                  one_of({1, 1, 2, 3, 5}), one_of({1, 1, 3, 4, 7})});
    layer.stride = {between(1, 3), between(1, 3)};
  });
}

TEST_P(ConvolutionTest, BFloat16PairsMatchAten) {
  const Processor real = processor();
  if (GetParam() <= HWY_AVX3 && !real.bfloat16_pairs) GTEST_SKIP() << "no such instruction";
  processor().bfloat16_pairs = true;
  for (const int64_t side : {1, 2, 3, 4, 5, 6, 7, 41}) {
    Layer layer = plain(2, one_of({6, 46, 180}), one_of({130, 200}), side, side + 1);
    layer.stride = {2, 2};
    layer = with_options(layer);
    for (at::Tensor* tensor : {&layer.input, &layer.weight}) *tensor = tensor->to(at::kBFloat16);
    if (layer.residual) layer.residual = layer.residual->to(at::kBFloat16);
    cpu::Convolution conv = layer.sizes();
    conv.input.type = conv.weight.type = Element::kBFloat16;
    EXPECT_EQ(cpu::choose_algorithm(conv), Algorithm::kBFloat16Pairs);
    EXPECT_TRUE(is_close(layer.run(), layer.reference(), 6e-3));
  }
  processor() = real;
}

TEST_P(ConvolutionTest, SpansSeveralBlocksChunksAndPanels) {
  with_options(plain(2, 300, 19, 5, 7)).check();
  with_options(plain(1, 3, 5, 61, 90)).check();
  with_options(plain(1, 9, 150, 50, 53)).check();
  with_options(plain(2, 135, 70, 45, 50)).check();  // whose chunks share the transformed weights
  Layer doubled = plain(1, 140, 6, 23, 30);
  doubled.upsampled = {46, 60};
  ASSERT_TRUE(cpu::applies(Algorithm::kWinogradUpsampled, doubled.sizes()));
  with_options(doubled).check();
  for (int trial = 0; trial < 4; ++trial) {
    Layer few_pixels{normal({2, 261, 1, 2}), normal({9, 261, 1, 1})};
    few_pixels.padding = {0, 0, 0, 0};
    few_pixels.sample_bias = normal({2, 9, 1, 1});
    (trial == 0 ? few_pixels : with_options(few_pixels)).check();
  }
  with_options({normal({1, 2, 40, 41}), normal({3, 2, 38, 39})}).check();
}

TEST_P(ConvolutionTest, StaysAccurateWithUnevenWeightsAndALargeMean) {
  Layer layer = plain(1, 256, 16, 12, 12);
  layer.weight = layer.weight * (normal({16, 1, 1, 1}) + normal({256, 1, 1})).exp();
  layer.check();
  layer.input = layer.input + 100;
  layer.check();
}

TEST_P(ConvolutionTest, SpreadsNanAndInfinityAsEagerDoes) {
  for (const float value : {kNan, kInfinity, -kInfinity}) {
    Layer layer = plain(2, 5, 9, 10, 11);
    layer.input[between(0, 1)][between(0, 4)][between(0, 9)][between(0, 10)].fill_(value);
    layer.check();
    layer.upsampled = {20, 22};
    with_options(layer).check();

    layer = plain(1, 5, 9, 10, 11);
    layer.weight[between(0, 8)][2][1][1].fill_(value);
    layer.check();
  }
}

TEST_P(ConvolutionTest, SurvivesAnOverflowInsideATransform) {
  Layer layer = plain(1, 4, 4, 8, 8);
  layer.input = layer.input.sign() * 3e38;
  layer.weight = layer.weight * 1e-10;
  layer.check();
}

TEST_P(ConvolutionTest, KeepsEachErrorSmallBesideItsOwnWindow) {
  for (const double factor : {0.0, 1e-7, 1e-2, 10.0, 40.0, 300.0, -9999.0, 1e20}) {
    for (const int64_t channels : {1, 21}) {
      Layer layer = plain(2, 21, one_of({3, 16, 35}), 14, 19);
      const at::Tensor some = layer.input.narrow(1, 21 - channels, channels);
      some.narrow(2, between(0, 4), 5).narrow(3, between(0, 4), 6).mul_(factor);
      some.select(2, between(10, 13)).select(2, between(11, 18)).fill_(factor);
      layer.check_each_window();
      with_options(layer).check_each_window();
      with_options(layer.doubled()).check_each_window();
    }
  }
}

TEST_P(ConvolutionTest, SeesAnOutlierBehindALargeChannelWithSmallWeights) {
  const Layer layer = plain(1, 8, 16, 12, 12);
  layer.input[0][0].mul_(1e7);
  layer.weight.select(1, 0).mul_(1e-7);
  const at::Tensor expected = layer.reference();
  const at::Tensor allowed = kWindowTolerance * layer.magnitudes();
  layer.input[0][5][6][5].fill_(-1e7);
  layer.for_each_result([&](const at::Tensor& result) {
    const at::Tensor changed = (result - expected).abs() > allowed;
    EXPECT_EQ(changed.any(1).sum().item<int64_t>(), 9);
  });
}

TEST_P(ConvolutionTest, SeesOutliersThatCancelInEveryFilter) {
  const Layer layer = plain(1, 8, 16, 12, 12);
  layer.weight.select(1, 0).copy_(-layer.weight.select(1, 1));
  layer.input[0].select(1, 6).select(1, 5).narrow(0, 0, 2).fill_(1e6);
  layer.check_each_window();
}

TEST_P(ConvolutionTest, IsExactOnWholeAndDyadicNumbers) {
  for (const int64_t channels : {1, 3, 150}) {
    Layer layer = plain(2, channels, 19, 9, 11);
    layer.input = (layer.input * 50).round() / 64;
    layer.weight = (layer.weight * 50).round();
    layer.bias = normal({19}).round();
    if (coin()) layer.affine = (normal({2, 2, channels}) * 2).round();
    for (const Layer& each : {layer, layer.doubled()}) {
      each.for_each_result(
          [&](const at::Tensor& result) { EXPECT_TRUE(wide(result).equal(each.reference())); });
    }
  }
}

TEST_P(ConvolutionTest, IsExactInAFilterThatReadsOnlyWholeNumbers) {
  const Layer layer = plain(1, 40, 100, 9, 11);
  const int64_t filter = between(0, 99);
  layer.input.narrow(1, 0, 39).mul_(20).round_();
  layer.weight[filter].mul_(100).round_()[39].zero_();
  layer.for_each_result([&](const at::Tensor& result) {
    EXPECT_TRUE(wide(result[0][filter]).equal(layer.reference()[0][filter]));
  });
  with_options(layer).check();
}

TEST_P(ConvolutionTest, IsExactInAFilterThatCancelsAlongStripes) {
  Layer layer = plain(1, 1, 5, 12, 12);
  layer.input = normal({1, 1, 12, 1}).repeat({1, 1, 1, 12});
  layer.weight[2][0].zero_().select(1, 0).fill_(1);
  layer.weight[2][0].select(1, 2).fill_(-1);
  layer.for_each_result([](const at::Tensor& result) {
    EXPECT_FALSE(result[0][2].narrow(1, 1, 10).any().item<bool>());
  });
}

TEST_P(ConvolutionTest, KeepsAFlatRegionFlat) {
  for (const int64_t factor : {1, 2}) {
    Layer layer = plain(2, 20, 35, 21, 23);
    layer.input.narrow(2, 0, 17).narrow(3, 3, 15).copy_(normal({2, 20, 1, 1}));
    layer = with_options(factor == 2 ? layer.doubled() : layer);
    layer.check();
    layer.residual.reset();
    layer.for_each_result([&](const at::Tensor& result) {
      const at::Tensor columns = result.narrow(3, 3 * factor + 1, 15 * factor - 2);
      for (const at::Tensor& flat :
           {columns.narrow(2, 0, 1), columns.narrow(2, 1, 17 * factor - 2)}) {
        EXPECT_TRUE((flat == flat.narrow(2, 0, 1).narrow(3, 0, 1)).all().item<bool>());
      }
    });
  }
}

TEST_P(ConvolutionTest, DoubtsNothingInOrdinaryLayers) {
  Layer layer = plain(1, 64, 64, 21, 23);
  layer.input = layer.input.relu();
  for (const at::ScalarType stored : {at::kFloat, at::kBFloat16, at::kFloat8_e4m3fn}) {
    layer.weight = layer.weight.to(stored).to(at::kFloat);
    for (const Algorithm algorithm : {Algorithm::kWinograd2x2, Algorithm::kWinograd4x4}) {
      const cpu::Doubts doubts = layer.doubts(algorithm);
      EXPECT_LE(doubts.pixels.size(), 1);
      EXPECT_TRUE(doubts.filters.empty());
    }
  }
}

TEST_P(ConvolutionTest, DoubtsOnlyTheTilesAndPanelsConcerned) {
  const Layer layer = plain(1, 16, 192, 24, 24);
  layer.input[0][3][9][9].fill_(kNan);
  layer.weight[70][2].zero_();
  const cpu::Doubts doubts = layer.doubts(Algorithm::kWinograd4x4);
  EXPECT_THAT(doubts.pixels.size(), testing::AllOf(testing::Ge(16), testing::Le(18)));
  ASSERT_EQ(doubts.filters.size(), 1);
  EXPECT_LE(doubts.filters[0].count, 64);
}

TEST_P(ConvolutionTest, GivesTheSameBitsOnAnyThreads) {
  const int threads = at::get_num_threads();
  for (const int64_t side : {13, 100}) {
    const Layer layer = with_options(plain(1, 12, 70, side, side));
    // Something for each kind of doubt: a flat band, an outlier and a sparse filter.
    layer.input.narrow(2, 0, side / 2).fill_(0.3);
    layer.input[0][3][side - 3][5].fill_(1e5);
    layer.weight[69][4].zero_();
    const auto results = [&] { return std::array{layer.run(), layer.run(Algorithm::kDirect)}; };
    at::set_num_threads(1);
    const auto expected = results();
    const auto compare = [&] {
      const auto actual = results();
      EXPECT_TRUE(actual[0].equal(expected[0]) && actual[1].equal(expected[1]));
    };
    for (const int count : {3, 7}) {
      at::set_num_threads(count);
      const std::jthread other_caller(compare);
      compare();
    }
  }
  at::set_num_threads(threads);
}

TEST_P(ConvolutionTest, ChoosesLessArithmeticWhereItPays) {
  const auto choice = [](const Layer& layer) { return cpu::choose_algorithm(layer.sizes()); };
  EXPECT_EQ(choice(plain(1, 64, 64, 1, 1)), Algorithm::kDirect);
  EXPECT_EQ(choice(plain(2, 256, 256, 4, 4)), Algorithm::kWinograd2x2);
  Layer layer = plain(1, 64, 64, 32, 32);
  EXPECT_EQ(choice(layer), Algorithm::kWinograd4x4);
  layer.upsampled = {64, 64};
  EXPECT_EQ(choice(layer), Algorithm::kWinogradUpsampled);
  layer.upsampled = {64, 63};
  EXPECT_EQ(choice(layer), Algorithm::kWinograd4x4);
}

POLYTRACE_ON_EVERY_TARGET(ConvolutionTest);

TEST(ConvolutionScratch, DoesNotGrowWithTheImage) {
  const Layer layer{at::randn({1, 512, 512, 32}).movedim(-1, 1), at::randn({4, 32, 3, 3})};
  trim_arena(0);
  const size_t before = arena_resident_bytes();
  const at::Tensor result = layer.run();
  const size_t per_thread = size_t{4} << 20;
  EXPECT_LE(arena_resident_bytes() - before, result.nbytes() + at::get_num_threads() * per_thread);
}

}  // namespace
}  // namespace polytrace::cpu::test
