// Each shape rule, and each claim that layout makes no difference, against the real operation,
// called through the dispatcher.
#include <ATen/Context.h>
#include <ATen/ops/randint.h>
#include <gtest/gtest.h>

#include "invocation.h"

namespace polytrace::rules::testing {
namespace {

std::vector<Sizes> evaluate_all(const std::vector<Shape>& shapes, const Sizes& sizes) {
  std::vector<Sizes> values(shapes.size());
  std::ranges::transform(shapes, values.begin(),
                         [&](const Shape& shape) { return evaluate(shape, sizes); });
  return values;
}

guards::GuardSet guards_at(const Sizes& example) {
  return {example, [] { return std::string(); }};
}

void check(const std::string& name, const Case& one) {
  SCOPED_TRACE(name + " in the case of " + one.operators);
  const c10::OperatorHandle op = find_operator(name);
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): runs must repeat.
  const int wanted = one.expect == Expect::Guards ? 12 : 3;
  int examples = 0;
  int generalized = 0;
  bool guarded = false;
  for (int attempt = 0; attempt < 400 && examples < wanted; ++attempt) {
    const Sizes example = draw_sizes(random, {});
    const Invocation first(op, one, example);
    const auto real = first.run();
    if (!real) continue;
    ++examples;
    guards::GuardSet guards = guards_at(example);
    const auto shapes = result_shapes(op.schema(), first.arguments, guards);
    ASSERT_EQ(shapes.has_value(), one.expect != Expect::NoShapes)
        << ::testing::PrintToString(example);
    if (!shapes) return;
    ASSERT_EQ(evaluate_all(*shapes, example), *real);
    const std::vector<guards::Guard> kept = guards.guards();
    guarded |= !kept.empty();
    for (int draw = 0, tried = 0; draw < 200 && tried < 4; ++draw) {
      const Sizes sizes = draw_sizes(random, example);
      if (!admits(kept, sizes)) continue;
      ++tried;
      const Invocation other(op, one, sizes);
      const auto expected = other.run();
      if (!expected) continue;
      ASSERT_EQ(evaluate_all(*shapes, sizes), *expected)
          << ::testing::PrintToString(std::pair(example, sizes));
      generalized += other.signature != first.signature || first.signature.empty() ? 1 : 0;
    }
  }
  ASSERT_GT(examples, 0) << "the operation refuses this case";
  EXPECT_GT(generalized, 0);
  EXPECT_EQ(guarded, one.expect == Expect::Guards);
}

TEST(ShapeRules, MatchTheRealOperationsAtOtherSizes) { for_each_case(check); }

TEST(ShapeRules, CasesNameRealArguments) {
  for (const Case& one : cases()) {
    for (const auto& option : one.options) {
      const auto takes_it = [&](const std::string& name) {
        return find_operator(name).schema().argumentIndexWithName(option.first).has_value();
      };
      EXPECT_TRUE(std::ranges::any_of(words(one.operators), takes_it))
          << one.operators << ": " << option.first;
    }
  }
}

// The first result's shape, and then the guards.
std::vector<std::string> describe(const Case& one, const Sizes& example) {
  const std::vector<std::string> names = {"h", "w"};
  const c10::OperatorHandle op = find_operator(one.operators);
  guards::GuardSet guards = guards_at(example);
  const auto shapes = result_shapes(op.schema(), Invocation(op, one, example).arguments, guards);
  std::vector<std::string> texts;
  if (!shapes) return texts;
  for (const Expr& size : shapes->at(0)) texts.push_back(to_string(size, names));
  for (const guards::Guard& guard : guards.guards())
    texts.push_back("if " + to_string(guard, names));
  return texts;
}

TEST(ShapeRules, GiveShortFormulas) {
  using Texts = std::vector<std::string>;
  const Expr h = Expr::symbol(0);
  const Expr w = Expr::symbol(1);
  const Expr top = floor_div(96 - h, 2);
  EXPECT_EQ(describe({"slice.Tensor", {{96}}, {{"end", h}}}, {8, 8}), (Texts{"h", "if h <= 96"}));
  EXPECT_EQ(describe({"slice.Tensor", {{96}}, {{"start", top}, {"end", top + h}}}, {8, 8}),
            (Texts{"h", "if h <= 96"}));
  EXPECT_EQ(describe({"slice.Tensor", {{w}}, {{"start", -3}}}, {8, 8}), Texts{"min(w, 3)"});
  EXPECT_EQ(
      describe({"upsample_nearest1d.vec", {{1, 1, w}}, {{"scale_factors", Expr::constant(2.0)}}},
               {8, 8}),
      (Texts{"1", "1", "2 * w"}));
  EXPECT_EQ(describe({"avg_pool1d", {{1, w}}, {{"kernel_size", 2}, {"ceil_mode", 1}}}, {8, 8}),
            (Texts{"1", "(w + 1) // 2"}));
  EXPECT_EQ(describe({"add.Tensor", {{h}, {w}}}, {8, 8}), (Texts{"h", "if h == w"}));
  EXPECT_EQ(describe({"add.Tensor", {{h}, {w}}}, {1, 8}), (Texts{"w", "if h == 1"}));
}

// Few distinct values, so that a choice among ties shows too.
at::Tensor scrambled(const at::Tensor& tensor) {
  return tensor.is_floating_point() ? at::randint(1, 5, tensor.sizes(), tensor.options()) : tensor;
}

bool may_get_another_layout(const c10::OperatorHandle& op, const torch::jit::Stack& stack) {
  ir::Program program;
  ir::Node node{op};
  for (const c10::IValue& value : stack) {
    node.arguments.push_back(value.isTensor() ? ir::Argument::of_value(program.add_value(
                                                    ir::Metadata::of(value.toTensor())))
                                              : ir::Argument::of_constant(value));
  }
  return (ir::traits_of(program, node) & ir::kIgnoresLayout) != 0;
}

// Returns whether the call may get other layouts, under which it must give the same values.
bool check_layouts(const c10::OperatorHandle& op, const torch::jit::Stack& given) {
  const torch::jit::Stack stack = with_tensors(given, scrambled);
  const std::string& name = op.operator_name().name;
  if (!may_get_another_layout(op, stack) || name.find("empty") != name.npos) return false;
  const auto results_in = [&](int64_t innermost) {
    torch::jit::Stack laid_out = with_tensors(stack, [&](const at::Tensor& tensor) {
      if (tensor.dim() < 2) return tensor.clone();
      return tensor.movedim(innermost, -1)
          .clone(at::MemoryFormat::Contiguous)
          .movedim(-1, innermost)
          .clone();
    });
    op.callBoxed(laid_out);
    std::vector<at::Tensor> results;
    for (const c10::IValue& value : laid_out)
      std::ranges::copy(ir::tensors_in(value), std::back_inserter(results));
    return results;
  };
  const auto is_close = [](const at::Tensor& a, const at::Tensor& b) {
    return a.allclose(b, 1e-4, 1e-4, /*equal_nan=*/true);
  };
  const std::vector<at::Tensor> want = results_in(-1);
  for (const int64_t innermost : {0, 1}) {
    // A plan reshapes where the model viewed.
    if (name.find("view") != name.npos) continue;
    EXPECT_TRUE(std::ranges::equal(results_in(innermost), want, is_close))
        << op.operator_name() << " of " << (want.empty() ? at::IntArrayRef() : want[0].sizes());
  }
  return true;
}

TEST(Layouts, MakeNoDifferenceToAnOperatorThatMayGetAnother) {
  at::manual_seed(0);
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): runs must repeat.
  int checked = 0;
  for_each_case([&](const std::string& name, const Case& one) {
    const c10::OperatorHandle op = find_operator(name);
    for (int attempt = 0, examples = 0; attempt < 400 && examples < 6; ++attempt) {
      const Sizes sizes = draw_sizes(random, {});
      if (!Invocation(op, one, sizes).run()) continue;
      ++examples;
      checked += static_cast<int>(check_layouts(op, Invocation(op, one, sizes).stack()));
    }
  });
  EXPECT_GT(checked, 2000);
}

TEST(Layouts, MakeNoDifferenceToResamplingUnlessItAntialiasesOrItsFactorIsAFraction) {
  at::manual_seed(0);
  for (const c10::OperatorName& name : operators_with_rules()) {
    if (name.name.find("upsample") == name.name.npos || name.overload_name != "vec") continue;
    const c10::OperatorHandle op = ir::find_operator(c10::toString(name));
    const int axes = name.name[name.name.find_first_of("123")] - '0';
    const auto call = [&](int64_t side, c10::IValue size, c10::IValue factors,
                          at::ScalarType type) {
      Sizes sizes{1, 8, 2, 2, 2};
      sizes.resize(2 + axes);
      sizes.back() = side;
      torch::jit::Stack stack{at::zeros(sizes, type), std::move(size), std::move(factors)};
      if (op.schema().arguments().size() == 4) stack.insert(stack.end() - 1, false);
      return check_layouts(op, stack);
    };
    for (const int64_t side : {3, 14, 26, 64, 97}) {
      for (const double factor : {1.0, 2.0, 3.0, 7.0, 0.7, 1.01, 2.01}) {
        EXPECT_EQ(call(side, {}, std::vector(axes, factor), at::kFloat),
                  factor == std::floor(factor) && !name.name.ends_with("_aa"));
      }
      for (int64_t target = 1; target < 200; target += 3) {
        Sizes size(axes, 3);
        size.back() = target;
        for (const auto type : {at::kFloat, at::kDouble}) call(side, size, {}, type);
      }
    }
  }
}

TEST(Layouts, StayForRandomReinterpretingAndUnknownOperations) {
  const auto is_free = [](const std::string& name) {
    const c10::OperatorHandle op = find_operator(name);
    return may_get_another_layout(op, torch::jit::Stack(op.schema().arguments().size()));
  };
  for (const std::string& name : words("conv2d view add_.Tensor scaled_dot_product_attention"))
    EXPECT_TRUE(is_free(name)) << name;
  for (const std::string& name :
       words("view_as_real view.dtype as_strided fft_rfft add.out dropout rand_like normal_")) {
    EXPECT_FALSE(is_free(name)) << name;
  }
}

}  // namespace
}  // namespace polytrace::rules::testing
