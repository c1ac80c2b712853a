#include "examples/autoencoder.h"
#include "tests/cpp/api/support.h"

namespace polytrace::testing {
namespace {

class Settings : public ApiTest {
 protected:
  Probe probe;
};

TEST_F(Settings, ConfirmWatchesEachNewSizeOnce) {
  const auto fast = wrap(probe, {.confirm = true});
  for (const Tensor& x : {image(), image(5, 9), image(5, 9), image()}) {
    EXPECT_TRUE(matches(fast(x), probe(x)));
  }
  EXPECT_TRUE(counted(fast, {.replays = 2, .confirmations = 1, .recordings = 1}));
}

TEST_F(Settings, ExplainPrintsPlansOnRequest) {
  const auto fast = wrap(probe);
  expect_like_eager(fast, probe);
  EXPECT_THAT(fast.explain(), Not(HasSubstr("@cpu")));
  EXPECT_THAT(fast.explain({.plans = true}), HasSubstr("polytrace::conv2d@cpu(v0, w0, bias=w1"));
}

TEST_F(Settings, StrictThrowsInPlaceOfFallingBack) {
  expect_like_eager(wrap(probe, {.strict = true}), probe);
  const auto fast =
      wrap([](const Tensor& x) { return x * x.sum().item<float>(); }, {.strict = true});
  EXPECT_THAT([&] { fast(image()); },
              ::testing::ThrowsMessage<FallbackError>(HasSubstr("reads a tensor's values")));
}

TEST_F(Settings, VerifyCatchesAMemberThatTheKeyLeavesOut) {
  const auto fast = wrap(probe, {.verify = true, .key = [] { return ""; }});
  expect_like_eager(fast, probe);
  probe->gain = 3;
  EXPECT_THROW(fast(image()), VerificationError);
}

TEST_F(Settings, ExactIsEagerBitForBit) {
  example::Autoencoder autoencoder;
  const auto decode = wrap(autoencoder, &example::AutoencoderImpl::decode, {.exact = true});
  for (const Tensor& latent : {image(4, 4), image(4, 4), image(5, 3), image(5, 3)}) {
    EXPECT_TRUE(at::equal(decode(latent), autoencoder->decode(latent)));
  }
  EXPECT_TRUE(counted(decode, {.replays = 3, .recordings = 1}));
}

TEST_F(Settings, AKeyCoversAPlainMember) {
  const auto fast = wrap(probe, {.key = [&] { return std::to_string(probe->gain); }});
  for (const double gain : {2.0, 3.0, 2.0}) {
    probe->gain = gain;
    expect_like_eager(fast, probe);
  }
  EXPECT_TRUE(counted(fast, {.replays = 4, .confirmations = 1, .recordings = 1}));
}

TEST_F(Settings, AKeyCoversACapturedBranch) {
  bool negate = false;
  const auto model = [&](const Tensor& x) { return negate ? -x : x.exp(); };
  const auto fast = wrap(model, {.key = [&] { return negate ? "negate" : ""; }});
  for (const int64_t side : {4, 5, 6, 7}) {
    const Tensor x = image(side);
    EXPECT_TRUE(matches(fast(x), model(x)));
    negate = !negate;
  }
  EXPECT_TRUE(counted(fast, {.replays = 2, .recordings = 2}));
}

TEST_F(Settings, TheEnvironmentCanTurnPolytraceOff) {
  setenv("POLYTRACE_DISABLE", "1", /*overwrite=*/1);
  const auto fast = wrap(probe);
  const Tensor x = image();
  for (int call = 0; call < 2; ++call) EXPECT_TRUE(at::equal(fast(x), probe(x)));
  EXPECT_TRUE(counted(fast, {}));
}

}  // namespace
}  // namespace polytrace::testing
