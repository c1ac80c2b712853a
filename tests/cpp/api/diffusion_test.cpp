// The example UNet and autoencoder against eager, over sequences of sizes.
#include <polytrace/sweep.h>

#include "examples/autoencoder.h"
#include "examples/unet.h"
#include "tests/cpp/api/support.h"

namespace polytrace::testing {
namespace {

class UNetSizes : public ApiTest {
 protected:
  static auto call_at(int64_t height, int64_t width, int64_t batch, int64_t tokens) {
    return std::tuple(at::randn({batch, example::UNetImpl::kLatentChannels, height, width}),
                      at::randint(1000, {}),
                      at::randn({batch, tokens, example::UNetImpl::kTextChannels}));
  }
  static auto inputs(int64_t height, int64_t width) { return call_at(height, width, 1, 7); }

  void check(int64_t height, int64_t width, int64_t batch = 1, int64_t tokens = 7) {
    const auto [latent, timestep, text] = call_at(height, width, batch, tokens);
    const Tensor eager = unet(latent, timestep, text);
    // The first call at a size is a recording or a plain replay, and the second is optimized.
    EXPECT_TRUE(matches(fast(latent, timestep, text), eager)) << "first call";
    EXPECT_TRUE(matches(fast(latent, timestep, text), eager)) << "second call";
  }

  example::UNet unet;
  decltype(wrap(unet)) fast = wrap(unet);
};

TEST_F(UNetSizes, DivisibleThenOdd) {
  check(64, 64);
  check(150, 157);
  check(64, 64);
  EXPECT_TRUE(counted(fast, {.replays = 4, .recordings = 2}));
  EXPECT_EQ(fast.stats().graphs, 2);
}

TEST_F(UNetSizes, OddThenDivisible) {
  check(150, 157);
  check(64, 64);
  EXPECT_TRUE(counted(fast, {.replays = 2, .recordings = 2}));
  EXPECT_EQ(fast.stats().graphs, 2);
}

TEST_F(UNetSizes, EveryLatentFrom8To23) {
  std::vector<Size> sizes;
  for (int64_t height = 8; height <= 23; ++height) {
    for (int64_t width = 8; width <= 23; ++width) sizes.emplace_back(height, width);
  }
  sweep(fast, inputs, sizes).assert_ok();
  // Both sides divisible, the height alone, and not the height. The last two share a graph.
  EXPECT_TRUE(counted(fast, {.replays = 2 * 256 - 2, .recordings = 2}));
  EXPECT_EQ(fast.stats().graphs, 2);
}

TEST_F(UNetSizes, EveryBranchOverFourAxes) {
  const Ranges ranges{{"height", 8, 256}, {"width", 8, 256}, {"batch", 1, 8}, {"tokens", 1, 308}};
  sweep(fast, call_at, ranges).assert_ok();
  EXPECT_EQ(fast.stats().graphs, 2);
}

TEST_F(UNetSizes, BatchAndTokensVary) {
  check(8, 8, 2, 7);
  check(8, 12, 3, 5);
  check(12, 8, 1, 77);
  EXPECT_TRUE(counted(fast, {.replays = 5, .recordings = 1}));
}

TEST_F(UNetSizes, GuardsNameTheLineOfTheBranch) {
  check(8, 8);
  check(9, 8);
  EXPECT_THAT(fast.explain({.full = true}),
              ::testing::ContainsRegex(
                  R"(because it breaks the guard input0.size\(2\) % 4 == 0  \(unet.cpp:[0-9]+\))"));
  EXPECT_THAT(fast.explain({.full = true}), HasSubstr("guard input0.size(2) % 4 != 0  (unet.cpp:"));
}

using AutoencoderSizes = ApiTest;

TEST_F(AutoencoderSizes, EncodesOddImages) {
  example::Autoencoder autoencoder;
  const auto encode = wrap(autoencoder, &example::AutoencoderImpl::encode);
  for (const auto& [height, width] : {std::pair{32, 32}, {33, 47}, {39, 18}, {17, 17}, {75, 61}}) {
    const Tensor picture = at::randn({1, 3, height, width});
    const auto [eager_mean, eager_log_variance] = autoencoder->encode(picture);
    EXPECT_EQ(eager_mean.sizes(), c10::IntArrayRef({1, 4, height / 8, width / 8}));
    for (int call = 0; call < 2; ++call) {
      const auto [mean, log_variance] = encode(picture);
      EXPECT_TRUE(matches(mean, eager_mean));
      EXPECT_TRUE(matches(log_variance, eager_log_variance));
    }
  }
  EXPECT_TRUE(counted(encode, {.replays = 9, .recordings = 1}));
}

TEST_F(AutoencoderSizes, DecodesOddLatents) {
  example::Autoencoder autoencoder;
  const auto decode = wrap(autoencoder, &example::AutoencoderImpl::decode);
  for (const Tensor& latent : {image(4, 4), image(5, 7), image(9, 2)}) {
    const Tensor eager = autoencoder->decode(latent);
    EXPECT_TRUE(matches(decode(latent), eager));
    EXPECT_TRUE(matches(decode(latent), eager));
  }
  EXPECT_TRUE(counted(decode, {.replays = 5, .recordings = 1}));
}

TEST_F(AutoencoderSizes, HasTheParametersOfDiffusers) {
  const auto parameters = example::Autoencoder()->named_parameters();
  EXPECT_EQ(parameters.size(), 248);
  EXPECT_THAT(parameters.keys(),
              ::testing::IsSupersetOf({"encoder.down_blocks.0.downsamplers.0.conv.weight",
                                       "encoder.down_blocks.1.resnets.0.conv_shortcut.bias",
                                       "decoder.mid_block.attentions.0.to_out.0.weight",
                                       "decoder.up_blocks.2.upsamplers.0.conv.bias",
                                       "decoder.up_blocks.3.resnets.2.norm2.weight",
                                       "post_quant_conv.weight"}));
}

}  // namespace
}  // namespace polytrace::testing
