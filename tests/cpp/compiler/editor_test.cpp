// The editor's one check of legality, the printer and the verifier.
#include <torch/library.h>

#include "ir/pattern.h"
#include "ir/print.h"
#include "ir/verifier.h"
#include "tests/cpp/compiler/support.h"

namespace polytrace::testing {
namespace {

TORCH_LIBRARY(compiler_test, library) {
  library.def("unknown(Tensor x) -> Tensor", [](const Tensor& x) { return x.clone(); });
  library.def("inferred", [](const Tensor& x) { return x.mul_(2).clone(); });
}

// Whether `exp(neg(x))` may become one operation.
bool fuses(const Model& model) {
  ir::Program program = tape_of(model, at::randn({3}));
  const ir::Pattern pattern = ir::op("exp", {{"self", ir::op("neg", {{"self", "x"}})}});
  bool matched = false;
  bool applied = false;
  {
    ir::Editor editor(program);
    for (const ir::Node* node = editor.first(); node != nullptr; node = editor.after(*node)) {
      applied = ir::Match::find(editor, pattern, *node, [&](ir::Match& match) {
        matched = match.replace_with(ir::make_node("sin", {{"self", match["x"]}}));
        return editor.apply(match.edit());
      });
      if (applied) break;
    }
  }
  EXPECT_TRUE(matched);
  ir::verify(program);
  return applied;
}

Model with_between(const std::function<void(const Tensor&, const Tensor&)>& between) {
  return [between](const Tensor& input) {
    const Tensor x = input.cos();
    const Tensor negated = x.neg();
    between(x, negated);
    return negated.exp();
  };
}

TEST(Editor, MovesAReadPastWhatCannotChangeIt) {
  EXPECT_TRUE(fuses(with_between([](const Tensor& x, const Tensor&) { x.abs().add_(1); })));
  EXPECT_TRUE(fuses(with_between([](const Tensor&, const Tensor&) { at::rand({2}); })));
}

TEST(Editor, MovesNothingPastAWriteABarrierOrAnotherUse) {
  EXPECT_FALSE(fuses(with_between([](const Tensor& x, const Tensor&) { x[0].add_(1); })));
  EXPECT_FALSE(fuses(with_between([](const Tensor&, const Tensor& y) { y.add_(1); })));
  EXPECT_FALSE(fuses(with_between([](const Tensor&, const Tensor& y) { y.sum(); })));
  EXPECT_FALSE(fuses(with_between([](const Tensor&, const Tensor&) { unknown(at::ones({1})); })));
}

TEST(Editor, FusesOnEitherSideOfABarrier) {
  EXPECT_TRUE(fuses([](const Tensor& x) { return unknown(unknown(x).neg().exp()); }));
}

TEST(Editor, TakesArgumentsAndWeightsToOverlap) {
  const Tensor weight = at::ones({3});
  EXPECT_FALSE(fuses([&](const Tensor& x) {
    const Tensor negated = x.neg();
    weight.add_(1);
    return negated.exp();
  }));
}

TEST(Editor, RemovesOnlyDeadCodeThatCannotFail) {
  ir::Program program = tape_of(
      [](const Tensor& x) {
        x.to(at::kHalf).view({-1});
        x.index_select(0, at::zeros({1}, at::kLong));
        return at::dropout(x.sin(), 0.5, /*train=*/false);
      },
      at::randn({3}));
  EXPECT_EQ(ir::Editor(program).remove_dead_code(), 3);
  EXPECT_EQ(ir::to_text(program),
            "take v0: float32[3]\n"
            "v1: int64[1] = zeros([1], dtype=4)\n"
            "v2: float32[1] = index_select(v0, 0, v1)\n"
            "v3: float32[3] = sin(v0)\n"
            "return v3\n");
}

TEST(Traits, AnInferredSchemaMayWriteAnyArgument) {
  const auto op = ir::find_operator("compiler_test::inferred").typed<Tensor(const Tensor&)>();
  const ir::Program program =
      tape_of([&](const Tensor& x) { return unknown(op.call(x)); }, at::ones({1}));
  EXPECT_THAT(program.nodes[0].written, ::testing::ElementsAre(0));
  EXPECT_TRUE(program.nodes[1].written.empty() && program.nodes[1].is(ir::kBarrier));
}

TEST(Verifier, NamesTheFault) {
  const ir::Program sound = tape_of([](const Tensor& x) { return x.sin().cos(); }, at::ones({1}));
  const auto expect_fault = [&](const char* text, const auto& spoil) {
    ir::Program program = sound;
    spoil(program.nodes);
    EXPECT_THAT([&] { ir::verify(program); },
                ::testing::ThrowsMessage<std::logic_error>(::testing::HasSubstr(text)));
  };
  ir::verify(sound);
  expect_fault("not there yet", [](auto& nodes) { std::swap(nodes[0], nodes[1]); });
  expect_fault("never makes", [](auto& nodes) { nodes.pop_back(); });
  expect_fault("makes a value again", [](auto& nodes) { nodes.push_back(nodes[0]); });
  expect_fault("does not fit its schema", [](auto& nodes) { nodes[0].arguments[0] = {}; });
}

}  // namespace
}  // namespace polytrace::testing
