// Without a key the model's code runs once in every call, and a plan does its arithmetic.
#include <c10/util/ScopeExit.h>
#include <sys/resource.h>
#include <torch/autograd.h>
#include <torch/nn/modules/linear.h>

#include <fstream>
#include <future>
#include <regex>

#include "tests/cpp/api/support.h"

namespace polytrace::testing {
namespace {

using Following = ApiTest;

template <class Fast>
int64_t followed(const Fast& fast) {
  const std::string text = fast.explain();
  std::smatch found;
  return std::regex_search(text, found, std::regex("followed: (\\d+)")) ? std::stoi(found[1]) : 0;
}

template <class Fast, class Model>
void expect_followed(const Fast& fast, Model&& model, const Tensor& x = image()) {
  const int64_t before = followed(fast);
  const Stats stats = fast.stats();
  EXPECT_TRUE(matches(fast(x), model(x)));
  EXPECT_EQ(followed(fast), before + 1) << fast.explain();
  EXPECT_EQ(fast.stats().replays, stats.replays + 1) << fast.explain();
}

// Each call is made on two instances of the model, one of them wrapped.
template <class Make>
auto expect_like_a_twin(const Make& make, Options options = {}) {
  const auto seeded = [](const auto& work) {
    at::manual_seed(7);
    return work();
  };
  auto plain = seeded(make);
  auto fast = wrap(seeded(make), std::move(options));
  for (const Tensor& x : {image(), image(), image(5, 9), image(), image(5, 9), image(3, 4)}) {
    const Tensor ours = x.clone();
    const Tensor theirs = x.clone();
    EXPECT_TRUE(matches(seeded([&] { return fast(ours); }), seeded([&] { return plain(theirs); })));
    EXPECT_TRUE(matches(ours, theirs));
  }
  return fast;
}

TEST_F(Following, PlainMembersAssignedWeightsChildrenAndOptions) {
  Probe probe;
  const auto fast = wrap(probe);
  fast(image());
  const std::vector<std::function<void()>> changes{
      [] {}, [&] { probe->gain = 5; }, [&] { probe->conv->weight = probe->conv->weight + 1; },
      [&] { probe->conv = small_convolution(); }, [&] { probe->offset = at::randn({4, 1, 1}); }};
  for (const auto& change : changes) {
    change();
    for (int call = 0; call < 3; ++call) expect_followed(fast, probe);
    expect_followed(fast, probe, image(5, 7));
  }
  EXPECT_EQ(fast.stats().recordings, 1);
  probe->conv->options.stride({2, 2});
  for (int call = 0; call < 3; ++call) {
    const Tensor x = image();
    EXPECT_TRUE(matches(fast(x), probe(x)));
  }
  expect_followed(fast, probe);
}

TEST_F(Following, ACapturedBranchAndACapturedValue) {
  bool negate = false;
  const Tensor scale = at::ones({1});
  const auto model = [&](const Tensor& x) {
    return (negate ? -x.exp() : x.exp()) * *scale.data_ptr<float>();
  };
  const auto fast = wrap(model);
  for (int call = 0; call < 8; ++call) {
    const Tensor x = image();
    EXPECT_TRUE(matches(fast(x), model(x)));
    negate = call % 3 == 0;
    scale.add_(1);
  }
  EXPECT_EQ(followed(fast), 7);
  EXPECT_EQ(fast.stats().fallbacks, 0);
}

TEST_F(Following, TheModelRunsOnceInEveryCallAlsoWhenItIsRecorded) {
  int runs = 0;
  const auto fast = wrap([&](const Tensor& x) {
    ++runs;
    return x.sym_size(2) % 2 == 0 ? x.sin() : x.cos();
  });
  int calls = 0;
  for (const int64_t side : {8, 8, 6, 7, 9, 8}) {
    fast(image(side));
    EXPECT_EQ(runs, ++calls);
  }
  EXPECT_TRUE(counted(fast, {.replays = 4, .recordings = 2}));
}

TEST_F(Following, ASeedInsideTheModel) {
  const auto fast = expect_like_a_twin([] {
    return [step = 0](const Tensor& x) mutable {
      const Tensor first = x.sin() + at::randn_like(x);
      at::manual_seed(++step);
      return first * at::rand_like(x);
    };
  });
  EXPECT_TRUE(counted(fast, {.replays = 5, .recordings = 1}));
}

TEST_F(Following, TensorsAndSizesThatTheModelKeeps) {
  const auto fast = expect_like_a_twin([] {
    return [last = at::zeros({1}), height = c10::SymInt(0)](const Tensor& x) mutable {
      const bool is_as_before = std::exchange(height, x.sym_size(2)) == x.sym_size(2);
      const Tensor y = x.sin() + last.mean() + (is_as_before ? 1 : 2);
      last = y.transpose(2, 3);
      return y * height;
    };
  });
  EXPECT_GT(followed(fast), 3);
}

TEST_F(Following, WritesThroughPointers) {
  const auto fast = expect_like_a_twin([] {
    return [scratch = at::zeros({1})](const Tensor& x) {
      Tensor y = x.sin();
      float* value = scratch.data_ptr<float>();
      for (const float next : {1.0F, 2.0F, 3.0F}) {
        *value = next;
        y = y * scratch + x;
      }
      return y;
    };
  });
  EXPECT_EQ(followed(fast), 5);
}

TEST_F(Following, APointerThatIsTakenOnlyInLaterCalls) {
  expect_like_a_twin([] {
    return [calls = 0](const Tensor& x) mutable {
      const Tensor y = x.sin();
      const Tensor z = y.cos() + x;
      if (++calls > 1) *x.data_ptr<float>() = *y.data_ptr<float>() = 9;
      return y * z + x;
    };
  });
}

auto stream_through_one_buffer(bool is_parameter) {
  return expect_like_a_twin([=] {
    return [layers = at::randn({2, 4096, 4, 3, 3}),
            staging = at::zeros({4096, 4, 3, 3}).set_requires_grad(is_parameter)](Tensor x) {
      for (const int64_t layer : {0, 1}) {
        std::memcpy(staging.data_ptr(), layers.data_ptr<float>() + layer * staging.numel(),
                    staging.nbytes());
        x = at::conv2d(x, staging, {}, 1, 1).slice(1, 0, 4);
      }
      return x;
    };
  });
}

TEST_F(Following, AModelMayStreamItsWeightsThroughOneBuffer) {
  EXPECT_GT(followed(stream_through_one_buffer(/*is_parameter=*/false)), 0);
  EXPECT_GT(followed(stream_through_one_buffer(/*is_parameter=*/true)), 0);
}

TEST_F(Following, BorrowedMemoryMayBeFreedDuringTheCall) {
  const auto fast = expect_like_a_twin([] {
    return [](const Tensor& x) {
      std::vector<float> weight(size_t{40'000} * 4, 0.5F);
      return at::conv2d(x.sin(), at::from_blob(weight.data(), {40'000, 4, 1, 1}));
    };
  });
  EXPECT_GT(followed(fast), 0);
}

TEST_F(Following, GradientsReachAParameterThatIsAddedInPlace) {
  const Tensor offset = at::zeros({1}).set_requires_grad(true);
  const auto fast = wrap([&](const Tensor& x) {
    const Tensor hidden = x * 2;
    hidden.slice(1, 0, 2).add_(offset);
    return hidden.sum();
  });
  fast(image());
  const at::AutoGradMode training(true);
  for (int step = 1; step <= 8; ++step) {
    fast(image()).backward();
    EXPECT_EQ(offset.grad().item<float>(), step * 2 * 8 * 8);
  }
}

TEST_F(Following, AnErrorOfTheModelsOwnIsNotTakenForOneOfSizes) {
  int calls = 0;
  const auto fast = wrap([&](const Tensor& x) {
    if (++calls == 1) throw std::runtime_error("SymInt and symbolic sizes");
    return x.sin();
  });
  EXPECT_THROW(fast(image()), std::runtime_error);
  EXPECT_EQ(calls, 1);
}

// The smaller weight is copied, and the larger one is used at once.
TEST_F(Following, OneElementOfALargeWeightIsWrittenThroughAnOldPointer) {
  for (const int64_t features : {256, 1024}) {
    torch::nn::Linear linear(features, features);
    float* element = linear->weight.data_ptr<float>() + 1000;
    bool writes = false;
    const auto model = [&](const Tensor& x) {
      const float original = *element;
      const Tensor before = linear(x.sin());
      if (writes) *element = 100;
      const Tensor during = linear(x.cos());
      *element = original;
      return before * during;
    };
    const auto fast = wrap(model);
    const Tensor x = at::randn({8, features});
    fast(x);
    writes = true;
    expect_followed(fast, model, x);
  }
}

TEST_F(Following, AnArgumentIsTheCallersOwnTensor) {
  const Tensor special = image();
  const auto model = [&](const Tensor& x) {
    return x.is_same(special) && x.contiguous().is_same(special) && x.sym_size(2) % 2 == 0
               ? x.sin()
               : x.cos();
  };
  const auto fast = wrap(model);
  EXPECT_TRUE(matches(fast(special), special.sin()));
  EXPECT_THAT(fast.explain({.full = true}), HasSubstr("input0.size(2) % 2 == 0"));
  EXPECT_EQ(typeid(*special.unsafeGetTensorImpl()), typeid(c10::TensorImpl));
  expect_followed(fast, model, special);
  const Tensor other = image();
  EXPECT_TRUE(matches(fast(other), other.cos()));
}

TEST_F(Following, WhatTheModelKeepsIsWhatTheCallerHas) {
  Tensor given;
  Tensor made;
  const auto fast = wrap([&](const Tensor& x) {
    given = x;
    return made = x.sin();
  });
  Tensor x = image();
  for (int call = 0; call < 3; ++call) {
    const Tensor y = fast(x);
    EXPECT_TRUE(given.is_same(x) && made.is_same(y));
    x = y.flatten();
  }
  EXPECT_TRUE(counted(fast, {.replays = 1, .recordings = 2}));
}

TEST_F(Following, AnotherThreadMayUseAnArgumentMeanwhile) {
  const Tensor shared = image();
  bool is_in_use = true;
  const auto model = [&](const Tensor& x) {
    if (is_in_use) std::async(std::launch::async, [&] { return shared.sum(); }).get();
    return x.sin();
  };
  const auto fast = wrap(model, {.strict = true});
  EXPECT_TRUE(matches(fast(shared), shared.sin()));
  expect_followed(fast, model, shared);
  is_in_use = false;
  fast(shared);
  EXPECT_EQ(fast.stats().recordings, 1);
}

TEST_F(Following, ALackOfMemoryReachesTheModelsOwnTry) {
  const auto fast = wrap([](const Tensor& x, int64_t count) {
    try {
      return x.repeat({count, 1, 1, 1});
    } catch (const c10::Error&) {
      return -x;
    }
  });
  const Tensor x = image();
  fast(x, 2);
  fast(x, 3);
  ASSERT_EQ(followed(fast), 1);

  rlim_t pages_in_use = 0;
  std::ifstream("/proc/self/statm") >> pages_in_use;
  rlimit plenty{};
  getrlimit(RLIMIT_AS, &plenty);
  const rlimit little{pages_in_use * getpagesize() + (48 << 20), plenty.rlim_max};
  const auto restore = c10::make_scope_exit([&] { setrlimit(RLIMIT_AS, &plenty); });
  setrlimit(RLIMIT_AS, &little);
  EXPECT_TRUE(matches(fast(x, static_cast<int64_t>((256 << 20) / x.nbytes())), -x));
}

TEST_F(Following, SizesAreDividedAsInCpp) {
  const auto fast = expect_like_a_twin([] {
    return
        [](const Tensor& x) { return x * ((x.sym_size(2) - 10) / 3) + (x.sym_size(3) - 20) % 7; };
  });
  EXPECT_EQ(fast.stats().fallbacks, 0);
}

TEST_F(Following, CodeThatRejectsASymbolicSizeStillWritesAndDrawsOnce) {
  const auto fast = expect_like_a_twin([] {
    return [](const Tensor& x) {
      x.add_(at::rand_like(x));
      return x.sin() * x.sym_size(2).expect_int();
    };
  });
  EXPECT_EQ(fast.stats().fallbacks, 0) << fast.explain();
}

TEST_F(Following, OtherThreadsGradientsAndReshapedArguments) {
  expect_like_a_twin([] {
    return [](const Tensor& x) {
      const Tensor y = x.sin();
      return std::async(std::launch::async, [&] { return y.flatten().cos() + 1; }).get() * 2;
    };
  });
  expect_like_a_twin([] {
    return [](const Tensor& x) {
      const Tensor y = x.sin().set_requires_grad(true);
      const at::AutoGradMode with_gradients(true);
      return torch::autograd::grad({y.square().sum()}, {y})[0];
    };
  });
  expect_like_a_twin([] { return [](const Tensor& x) { return x.unsqueeze_(0).sin(); }; });
  expect_like_a_twin([] { return [](const Tensor& x) { return x.resize_({7}).sin(); }; });
  expect_like_a_twin([] {
    return [](const Tensor& x) {
      x.set_data(x.sin().flatten());
      return x.unsqueeze_(0).cos();
    };
  });
}

TEST_F(Following, ALinearLayerGetsTheFastKernelAndAnAssignedWeightIsLetGo) {
  torch::nn::Linear linear(256, 256);
  const auto fast = wrap(linear);
  const Tensor x = at::randn({64, 256});
  linear->weight = linear->weight * 2;
  fast(x);
  linear->weight = linear->weight * 2;
  const c10::weak_intrusive_ptr<c10::StorageImpl> first =
      linear->weight.storage().getWeakStorageImpl();
  for (int call = 0; call < 3; ++call) expect_followed(fast, linear, x);
  linear->weight = linear->weight * 2;
  expect_followed(fast, linear, x);
  EXPECT_TRUE(first.expired());
}

TEST_F(Following, WithAKeyANewSizeIsFollowedWithoutTheModel) {
  int runs = 0;
  const Probe probe;
  const auto model = [&](const Tensor& x) {
    ++runs;
    return probe.ptr()->forward(x);
  };
  const auto fast = wrap(model, {.key = [] { return ""; }});
  fast(image());
  EXPECT_EQ(runs, 1);
  expect_followed(fast, model, image(5, 7));
  EXPECT_EQ(runs, 2) << "only the comparison runs it";
}

}  // namespace
}  // namespace polytrace::testing
