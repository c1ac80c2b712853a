// warm, export_model, trace_model, load and check.
#include <polytrace/torchscript.h>
#include <torch/csrc/jit/serialization/import.h>
#include <unistd.h>

#include <csignal>

#include "examples/autoencoder.h"
#include "examples/unet.h"
#include "tests/cpp/api/support.h"

namespace polytrace::testing {
namespace {

class TorchScript : public ApiTest {
 protected:
  ~TorchScript() override { std::filesystem::remove(path); }

  static auto one_image(int64_t height, int64_t width) { return std::tuple(image(height, width)); }

  static auto unet_call(int64_t height, int64_t width) {
    return std::tuple(image(height, width), at::randint(1000, {}),
                      at::randn({1, 7, example::UNetImpl::kTextChannels}));
  }

  static auto throws_with(const char* text) {
    return ::testing::ThrowsMessage<std::exception>(HasSubstr(text));
  }

  const std::string path = c10::str(::testing::TempDir(), "polytrace-export-", getpid(), ".pt");
};

TEST_F(TorchScript, AnExportServesUnseenSizesWithAndWithoutPolytrace) {
  example::UNet unet;
  export_model(wrap(unet), path, unet_call);
  torch::jit::Module stock = torch::jit::load(path);
  const Loaded loaded = load(path, {.strict = true});
  for (const auto& [height, width] : {std::pair{12, 20}, {13, 11}}) {
    const auto [latent, timestep, text] = unet_call(height, width);
    const Tensor eager = unet(latent, timestep, text);
    const auto is_close = [&](const c10::IValue& got) {
      return matches(got.toTensor().contiguous(), eager.contiguous());
    };
    EXPECT_TRUE(is_close(stock.forward({latent, timestep, text})));
    EXPECT_TRUE(is_close(loaded(latent, timestep, text)));
    EXPECT_TRUE(is_close(loaded(latent, timestep, text)));
  }
  EXPECT_EQ(loaded.stats().replays, 2) << loaded.explain();
  sweep(unet, unet_call, {}, loaded).assert_ok();
}

TEST_F(TorchScript, ATraceHasEachBranchAndSavesItsGuards) {
  Probe probe;
  const auto model = [&](const Tensor& x) { return x.sym_size(3) > 100 ? -probe(x) : probe(x); };
  const torch::jit::Module traced = trace_model(model, one_image);
  sweep(model, one_image, {}, traced).assert_ok();
  EXPECT_THAT(check(model, one_image).wrong, ::testing::Contains(Size(8, 101)));

  trace_model(model, one_image, {{8, 8}}).save(path);
  EXPECT_THAT([&] { load(path)(image(8, 101)); },
              ::testing::ThrowsMessage<std::runtime_error>(::testing::AllOf(
                  HasSubstr("needs input0.size(3) <= 100"), Not(HasSubstr("\n")))));
}

TEST_F(TorchScript, AnAutoencoderKeepsBothMethodsInOneFile) {
  example::Autoencoder vae;
  const auto decode = wrap(vae, &example::AutoencoderImpl::decode);
  const auto encode = wrap(vae, &example::AutoencoderImpl::encode);
  encode(decode(image(4, 4)));
  export_model({{"decode", decode}, {"encode", encode}}, path);

  const Loaded loaded = load(path);
  const Tensor latent = image(3, 5);
  const Tensor decoded = vae->decode(latent);
  EXPECT_TRUE(matches(loaded.decode(latent), decoded));
  EXPECT_TRUE(matches(std::get<1>(loaded.encode(decoded)), std::get<1>(vae->encode(decoded))));
  EXPECT_THAT([&] { loaded(latent); }, throws_with("no method forward"));
}

TEST_F(TorchScript, ALoadedFileIsNotThrottledByManySizes) {
  export_model(wrap(Probe()), path, one_image, {{8, 8}});
  const Loaded loaded = load(path);
  for (int64_t height = 2; height < 60; ++height) loaded(image(height, 3));
  loaded(image(59, 3));
  EXPECT_EQ(loaded.stats().fallbacks, 0) << loaded.explain();
  EXPECT_EQ(loaded.stats().replays, 1);
}

TEST_F(TorchScript, WarmReportsHolesAndExportRefusesThem) {
  const auto fast = wrap([](const Tensor& x) {
    return x.sym_size(2) % 2 == 0 ? x.relu() : x * x.sum().item<double>();
  });
  const std::vector<Hole> holes = warm(fast, one_image, {{8, 8}, {7, 8}});
  ASSERT_EQ(holes.size(), 1);
  EXPECT_EQ(holes[0].size, Size(7, 8));
  EXPECT_THAT(holes[0].reason, HasSubstr("reads a tensor's values"));
  EXPECT_THAT([&] { export_model(fast, path, one_image, {{7, 8}}); }, throws_with("7x8"));
  EXPECT_FALSE(std::filesystem::exists(path));

  export_model(fast, path);
  EXPECT_THAT([&] { load(path)(image(7, 8)); }, throws_with("input0.size(2) % 2 == 0"));
}

TEST_F(TorchScript, AnArgumentThatIsAlsoCapturedIsNotExportedAsOne) {
  const Tensor first = image(8, 8);
  const auto model = [&](const Tensor& x) { return x.relu() - first.mean(); };
  const auto fast = wrap(model);
  fast(first);
  EXPECT_THAT([&] { export_model(fast, path); }, throws_with("also an argument"));
  EXPECT_FALSE(std::filesystem::exists(path));

  fast(first);
  export_model(fast, path, one_image, {{9, 9}});
  const Tensor other = image(8, 8);
  EXPECT_TRUE(matches(load(path)(other).toTensor(), model(other)));
}

TEST_F(TorchScript, AnExportIsOfTheModelAsItIsNow) {
  double scale = 2;
  const auto model = [&](const Tensor& x, int64_t power) { return x.pow(power) * scale; };
  const auto fast = wrap(model);
  const Tensor x = image(8, 8);
  fast(x, 3);
  scale = 3;
  EXPECT_THAT([&] { export_model(fast, path); }, throws_with("has changed"));

  fast(x, 3);
  {
    const c10::AutoGradMode with_gradients(true);
    export_model(fast, path);
  }
  EXPECT_TRUE(matches(load(path)(x).toTensor(), model(x, 3)));
}

TEST_F(TorchScript, AnExportHasTheGuardsAsTheyAreNow) {
  int64_t limit = 32;
  const auto model = [&](const Tensor& x) { return x.sym_size(2) > limit ? x.sin() : x.cos(); };
  const auto fast = wrap(model);
  fast(image(8, 8));
  limit = 16;
  EXPECT_THAT([&] { export_model(fast, path); }, throws_with("has changed"));

  fast(image(8, 8));
  limit = 20;
  export_model(fast, path, one_image);
  for (const Tensor& x : {image(18, 8), image(24, 8)})
    EXPECT_TRUE(matches(load(path)(x).toTensor(), model(x)));
}

TEST_F(TorchScript, AnExportLeavesOutStaleBranchesOfEarlierCalls) {
  double scale = 2;
  const auto model = [&](const Tensor& x, int64_t power) {
    return (x.sym_size(2) % 2 == 1 ? x.sin() : x.cos()).pow(power) * scale;
  };
  const auto fast = wrap(model);
  fast(image(9, 9), 3);
  scale = 5;
  fast(image(8, 8), 2);
  const auto cubed = [](int64_t height, int64_t width) {
    return std::tuple(image(height, width), 3);
  };
  export_model(fast, path, cubed, {{8, 8}});
  const Tensor x = image(10, 10);
  EXPECT_TRUE(matches(load(path)(x).toTensor(), model(x, 3)));
  EXPECT_THAT([&] { load(path)(image(9, 9)); }, throws_with("% 2"));
}

TEST_F(TorchScript, CheckFindsASilentBranchAndOutlivesASegfault) {
  Probe probe;
  const auto model = [&](const Tensor& x) {
    if (x.sym_size(2) == 11) std::raise(SIGSEGV);
    return x.sym_size(3) % 2 == 0 ? probe(x) : -probe(x);
  };
  const CheckReport report = check(model, one_image, {{8, 8}, {11, 8}, {8, 9}, {9, 10}});
  EXPECT_EQ(report.crashes, std::vector{Size(11, 8)});
  EXPECT_EQ(report.wrong, std::vector{Size(8, 9)});
  EXPECT_THAT([&] { report.assert_ok(); }, throws_with("input0.size(3) % 2 == 0"));
  EXPECT_TRUE(probe->conv->weight.requires_grad());
}

}  // namespace
}  // namespace polytrace::testing
