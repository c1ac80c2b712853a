#include "backends/cpu/convolution.h"

#include <ATen/Parallel.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/conv2d.h>

#include <array>
#include <thread>

#include "backends/cpu/arena.h"
#include "backends/cpu/operators.h"
#include "support.h"

namespace polytrace::cpu::test {
namespace {

using namespace operators;

using cpu::Algorithm;

constexpr double kTolerance = 5e-6;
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

  [[nodiscard]] at::Tensor run(Algorithm algorithm) const {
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
    cpu::convolve(conv, algorithm);
    return copies.back().movedim(-1, 1);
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

TEST_P(ConvolutionTest, SpansSeveralBlocksChunksAndPanels) {
  with_options(plain(2, 300, 19, 5, 7)).check();
  with_options(plain(1, 3, 5, 61, 90)).check();
  with_options(plain(1, 9, 150, 50, 53)).check();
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

TEST_P(ConvolutionTest, GivesTheSameBitsOnAnyThreads) {
  const int threads = at::get_num_threads();
  for (const int64_t side : {13, 100}) {
    const Layer layer = with_options(plain(1, 12, 40, side, side));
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
