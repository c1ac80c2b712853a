// What can be wrapped, and what may go in and come out.
#include <ATen/CPUGeneratorImpl.h>
#include <torch/csrc/jit/api/module.h>

#include "tests/cpp/api/support.h"

namespace polytrace::testing {
namespace {

using Callables = ApiTest;

Tensor pixel_rows(const Tensor& x) {
  return x.reshape_symint({x.sym_size(2) * x.sym_size(3), -1}).sin();
}

TEST_F(Callables, AFunctionIsRecordedOnceForAllSizes) {
  const auto fast = wrap(pixel_rows);
  for (const Tensor& x : {image(), image(), image(5, 9)})
    EXPECT_TRUE(matches(fast(x), pixel_rows(x)));
  EXPECT_TRUE(counted(fast, {.replays = 2, .recordings = 1}));
}

TEST_F(Callables, AReplayWithAKeyRunsNoneOfTheModel) {
  int runs = 0;
  const auto model = [&](const Tensor& x) {
    ++runs;
    return x.relu();
  };
  const auto fast = wrap(model, {.key = [] { return ""; }});
  fast(image());
  const int runs_to_record = runs;
  const Tensor x = image(3, 4);
  EXPECT_TRUE(matches(fast(x), x.relu()));
  EXPECT_EQ(runs, runs_to_record);
}

TEST_F(Callables, ALambdaSeesWritesToItsCapturedTensor) {
  const Tensor weight = at::randn({4, 4, 3, 3});
  const auto model = [weight](const Tensor& x) { return at::conv2d(x, weight); };
  const auto fast = wrap(model);
  const Tensor x = image();
  for (int call = 0; call < 4; ++call) {
    EXPECT_TRUE(matches(fast(x), model(x)));
    weight.normal_();
  }
  EXPECT_TRUE(counted(fast, {.replays = 3, .recordings = 1}));
}

TEST_F(Callables, AModuleMayBeAHolderOrASharedPointer) {
  Probe probe;
  expect_like_eager(wrap(probe), probe);
  expect_like_eager(wrap(probe.ptr()), probe);
  expect_like_eager(wrap(probe.ptr(), &ProbeImpl::forward), probe);
}

TEST_F(Callables, CopiesShareOneCache) {
  const auto fast = wrap(pixel_rows);
  const std::function<Tensor(const Tensor&)> copy = fast;
  fast(image());
  copy(image());
  EXPECT_TRUE(counted(fast, {.replays = 1, .recordings = 1}));
}

TEST_F(Callables, AWrappedPartIsTapedWithItsCaller) {
  const auto inner = wrap(pixel_rows);
  const auto outer = wrap([&](const Tensor& x) { return inner(x + 1) * 2; });
  for (const Tensor& x : {image(), image(3, 5)})
    EXPECT_TRUE(matches(outer(x), pixel_rows(x + 1) * 2));
  EXPECT_TRUE(counted(outer, {.replays = 1, .recordings = 1}));
}

TEST_F(Callables, AScriptedModuleFollowsItsBranchAndItsAttributes) {
  torch::jit::Module script("Scripted");
  script.register_parameter("weight", at::randn({4, 4, 3, 3}), /*is_buffer=*/false);
  script.register_attribute("gain", c10::FloatType::get(), 2.0);
  script.define(R"(
    def forward(self, x):
        y = torch.conv2d(x, self.weight) * self.gain
        if x.size(2) % 2 == 0:
            y = y.tanh()
        return y
  )");
  const auto fast = wrap(script);
  const auto check = [&](const Tensor& x) {
    const int64_t replays = fast.stats().replays;
    for (int call = 0; call < 3; ++call) {
      EXPECT_TRUE(matches(fast(x).toTensor(), script.forward({x}).toTensor()));
    }
    EXPECT_EQ(fast.stats().replays, replays + 2) << fast.explain();
  };
  check(image(8, 8));
  check(image(9, 8));
  script.setattr("gain", 3.0);
  check(image(9, 8));
  script.setattr("weight", at::randn({4, 4, 1, 1}));
  check(image(9, 8));
}

TEST_F(Callables, APlainSizePinsThatSideAlone) {
  const int line = __LINE__ + 1;
  const auto model = [](const Tensor& x) { return x / x.size(2); };
  const auto fast = wrap(model, {.key = [] { return ""; }});
  for (const Tensor& x : {image(8, 8), image(8, 5), image(9, 8), image(9, 3)}) {
    EXPECT_TRUE(matches(fast(x), model(x)));
  }
  EXPECT_TRUE(counted(fast, {.replays = 2, .confirmations = 1, .recordings = 1}));
  EXPECT_THAT(fast.explain({.full = true}),
              HasSubstr(c10::str("input0.size(2) == 8  (callables_test.cpp:", line, ")")));
}

TEST_F(Callables, OtherArgumentsChooseThePath) {
  const auto model = [](const Tensor& x, double gain, int power, bool negate,
                        const std::string& mode, const std::optional<Tensor>& bias) {
    const Tensor y = (mode == "sin" ? x.sin() : x.cos()).pow(power) * gain;
    return (negate ? -y : y) + bias.value_or(x);
  };
  const auto fast = wrap(model, {.key = [] { return ""; }});
  const Tensor x = image();
  const std::optional<Tensor> none, bias = image();
  const auto check = [&](const auto&... arguments) {
    EXPECT_TRUE(matches(fast(x, arguments...), model(x, arguments...)));
  };
  for (int round = 0; round < 2; ++round) {
    check(0.5, 2, false, "sin", none);
    check(1.5, 2, false, "sin", none);
    check(0.5, 3, false, "sin", none);
    check(0.5, 2, true, "sin", none);
    check(0.5, 2, false, "cos", none);
    check(0.5, 2, false, "sin", bias);
  }
  EXPECT_EQ(fast.stats().replays, 6) << fast.explain();
}

TEST_F(Callables, NestedArgumentsAndResultsStayPolymorphic) {
  const auto fast = wrap([](const std::vector<Tensor>& parts,
                            const std::tuple<Tensor, double>& scaled) {
    const auto& [x, gain] = scaled;
    return std::tuple(at::cat(parts, 2), std::vector{x * gain, x}, std::string("done"), x.dim());
  });
  for (const int64_t side : {4, 4, 7}) {
    const std::vector parts{image(side, 3), image(2, 3)};
    const Tensor x = image(side);
    const auto [joined, list, text, rank] = fast(parts, std::tuple(x, 3.0));
    EXPECT_TRUE(matches(joined, at::cat(parts, 2)));
    ASSERT_EQ(list.size(), 2);
    EXPECT_TRUE(matches(list[0], x * 3));
    EXPECT_TRUE(list[1].is_same(x));
    EXPECT_EQ(text, "done");
    EXPECT_EQ(rank, 4);
  }
  EXPECT_TRUE(counted(fast, {.replays = 2, .recordings = 1}));
}

TEST_F(Callables, OneTensorPassedTwiceIsNotMistakenForTwo) {
  const auto fast = wrap([](const Tensor& a, const Tensor& b) { return a * 2 - b; });
  const Tensor a = image();
  const Tensor b = image();
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(matches(fast(a, a), a));
    EXPECT_TRUE(matches(fast(a, b), a * 2 - b));
  }
  EXPECT_TRUE(counted(fast, {.replays = 2, .recordings = 2}));
}

TEST_F(Callables, AnArgumentIsWrittenOnceForEachCall) {
  const auto fast = wrap([](const Tensor& x) { return x.add_(1); });
  const Tensor x = at::zeros({3});
  for (int call = 0; call < 3; ++call) EXPECT_TRUE(fast(x).is_same(x));
  EXPECT_TRUE(matches(x, at::full({3}, 3.0F)));
  EXPECT_TRUE(counted(fast, {.replays = 2, .recordings = 1}));
}

TEST_F(Callables, ResultsBelongToTheCaller) {
  Probe probe;
  const auto fast = wrap(probe);
  const std::vector inputs{image(), image(), image(), image()};
  std::vector<Tensor> results(inputs.size());
  std::ranges::transform(inputs, results.begin(), fast);
  for (size_t i = 0; i < inputs.size(); ++i) EXPECT_TRUE(matches(results[i], probe(inputs[i])));
  EXPECT_TRUE(counted(fast, {.replays = 3, .recordings = 1}));
}

TEST_F(Callables, RandomNumbersAreEagersSeedForSeed) {
  const auto model = [](const Tensor& x, const at::Generator& generator) {
    return x + at::randn_symint(x.sym_sizes(), generator) * at::rand_like(x);
  };
  const auto fast = wrap(model);
  const std::vector inputs{image(), image(), image(5, 3), image(5, 3)};
  const auto draw = [&](const auto& function, uint64_t seed) {
    at::manual_seed(seed);
    const auto generator = at::make_generator<at::CPUGeneratorImpl>(seed + 100);
    std::vector<Tensor> draws(inputs.size());
    std::ranges::transform(inputs, draws.begin(),
                           [&](const Tensor& x) { return function(x, generator).flatten(); });
    return at::cat(draws);
  };
  for (const uint64_t seed : {1, 2}) EXPECT_TRUE(matches(draw(fast, seed), draw(model, seed)));
  EXPECT_TRUE(counted(fast, {.replays = 7, .recordings = 1}));
}

}  // namespace
}  // namespace polytrace::testing
