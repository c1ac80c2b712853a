// What cannot be replayed runs eagerly with a reason, and bad input fails as it does in eager.
#include "tests/cpp/api/support.h"

namespace polytrace::testing {
namespace {

using Fallbacks = ApiTest;

// Values of either sign, so that a replay of the first call would be wrong for the second.
template <class Model>
void expect_fallback(const Model& model, const std::string& reason) {
  const auto fast = wrap(model);
  for (const float value : {1.0F, -2.0F, 3.0F}) {
    const Tensor x = at::full({3}, value);
    EXPECT_TRUE(at::equal(fast(x), model(x)));
  }
  EXPECT_TRUE(counted(fast, {.fallbacks = 3}));
  EXPECT_THAT(fast.explain(), HasSubstr(reason));
}

template <class Work>
std::string error_of(const Work& work) {
  try {
    work();
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  }
  return "no error";
}

TEST_F(Fallbacks, ABranchOnAValue) {
  const int line = __LINE__ + 1;
  const auto model = [](const Tensor& x) { return x.sum().item<float>() > 0 ? x + 1 : x - 1; };
  expect_fallback(model, "reads a tensor's values");
  expect_fallback(model, c10::str("(fallback_test.cpp:", line, ")"));
}

TEST_F(Fallbacks, ADataPointer) {
  expect_fallback([](const Tensor& x) { return x * *x.data_ptr<float>(); },
                  "through a data pointer");
  expect_fallback([](const Tensor& x) { return x * *(x + 1).const_data_ptr<float>(); },
                  "through a data pointer");
}

TEST_F(Fallbacks, AnAccessor) {
  expect_fallback([](const Tensor& x) { return x * x.accessor<float, 1>()[0]; },
                  "through a data pointer");
}

TEST_F(Fallbacks, ASizeThatDependsOnValues) {
  expect_fallback([](const Tensor& x) { return x.masked_select(x > 0); },
                  "may depend on a tensor's values");
}

TEST_F(Fallbacks, GradientsStillFlow) {
  Probe probe;
  const auto fast = wrap(probe);
  expect_like_eager(fast, probe);
  const at::AutoGradMode with_gradients(true);
  const Tensor x = image();
  fast(x).sum().backward();
  const Tensor gradient = probe->conv->weight.grad().clone();
  probe->zero_grad();
  probe(x).sum().backward();
  EXPECT_TRUE(matches(gradient, probe->conv->weight.grad()));
  EXPECT_TRUE(counted(fast, {.replays = 1, .recordings = 1, .fallbacks = 1}));
  EXPECT_THAT(fast.explain(), HasSubstr("needs gradients"));
}

TEST_F(Fallbacks, ABadShapeThrowsEagersErrorAndTheNextCallWorks) {
  Probe probe;
  const auto fast = wrap(probe);
  const Tensor bad = at::randn({1, 5, 8, 8});
  const std::string expected = error_of([&] { probe(bad); });
  ASSERT_THAT(expected, HasSubstr("4 channels"));
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(error_of([&] { fast(bad); }), expected);
    expect_like_eager(fast, probe);
  }
}

TEST_F(Fallbacks, ABadValueThrowsEagersErrorFromAReplay) {
  const auto model = [](const Tensor& x, const Tensor& index) {
    return x.add_(1).index_select(0, index);
  };
  const auto fast = wrap(model);
  const Tensor good = at::full({1}, 1, at::kLong);
  const Tensor bad = at::full({1}, 7, at::kLong);
  const Tensor x = at::zeros({3});
  fast(x, good);
  fast(x, good);
  EXPECT_EQ(error_of([&] { fast(x, bad); }), error_of([&] { model(at::zeros({3}), bad); }));
  EXPECT_TRUE(matches(fast(x, good), at::full({1}, 4.0F)));
  EXPECT_TRUE(counted(fast, {.replays = 2, .recordings = 1, .fallbacks = 1}));
}

TEST_F(Fallbacks, TheModelsOwnCheckIsNeverSkipped) {
  const auto fast = wrap([](const Tensor& x) {
    if (x.sym_size(2) > 10) throw std::length_error("too tall");
    return x + 1;
  });
  fast(image(8));
  EXPECT_THROW(fast(image(11)), std::length_error);
  const Tensor x = image(10);
  EXPECT_TRUE(matches(fast(x), x + 1));
  EXPECT_TRUE(counted(fast, {.replays = 1, .recordings = 1, .fallbacks = 1}));
}

}  // namespace
}  // namespace polytrace::testing
