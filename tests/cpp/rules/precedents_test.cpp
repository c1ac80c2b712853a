// What precedents predict of each operator, against what it really does: sizes, strides, types,
// aliases and errors, over layouts and sides of 1.
#include "follow/precedents.h"

#include <gtest/gtest.h>

#include <numeric>

#include "invocation.h"
#include "tests/cpp/compiler/support.h"

namespace polytrace::rules::testing {
namespace {

using Kind = follow::Prediction::Kind;

constexpr int kLayouts = 6;
constexpr int kDrawsForALayout = 24;

// The same layout for the same seed, whatever the sizes.
at::Tensor laid_out(const at::Tensor& tensor, unsigned seed) {
  if (seed == 0 || tensor.dim() == 0) return tensor;
  std::mt19937 random(seed);
  Sizes order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  const auto style = random() % 6;
  if (style < 2 && order.size() > 2) std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  if (style == 2 || style == 3) std::ranges::shuffle(order, random);
  const auto odd = static_cast<int64_t>(random() % (3 * order.size()));
  Sizes strides(order.size());
  int64_t stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    if (*dim == odd && style % 2 == 0) continue;
    strides[*dim] = stride *= *dim == odd ? 2 : 1;
    stride *= std::max<int64_t>(tensor.size(*dim), 1);
  }
  const at::Tensor memory = at::full({stride}, tensor.scalar_type() != at::kLong, tensor.options());
  return memory.as_strided(tensor.sizes(), strides);
}

// Empty if the recorder refuses the operation.
std::optional<ir::Program> tape_of(const c10::OperatorHandle& op, torch::jit::Stack stack) {
  const ir::Inputs none;
  polytrace::testing::AnyState host;
  trace::Recorder recorder(none, host);
  try {
    recorder.on_operation(op, stack);
  } catch (const std::exception&) {
    stack.clear();
  }
  return recorder.refusal() ? std::nullopt : std::optional(recorder.tape());
}

void expect_real(const follow::Prediction& prediction, const ir::Program& tape) {
  const ir::Node& node = tape.nodes[0];
  ASSERT_FALSE(node.error) << "it raises";
  if (prediction.kind == Kind::FirstArgument) {
    // A follower tries it, unless it writes.
    ASSERT_TRUE(node.written.empty() || node.results[0].value() == node.arguments[0].value());
    return;
  }
  for (size_t i = 0; i < node.results.size(); ++i) {
    const ir::Value& real = tape[node.results[i]];
    ASSERT_EQ(real.storage, node.results[i].value());
    ASSERT_FALSE(real.is_outside());
    ASSERT_EQ(prediction.results[i].dtype, real.dtype);
    ASSERT_EQ(c10::IntArrayRef(prediction.results[i].sizes), real.sizes);
    ASSERT_EQ(c10::IntArrayRef(prediction.results[i].strides), real.strides);
  }
}

std::string layouts_in(const ir::Program& tape) {
  std::string text;
  for (const ir::Value& value : tape.values)
    text += c10::str(" ", c10::IntArrayRef(value.sizes), "/", c10::IntArrayRef(value.strides));
  return text;
}

// Returns how many calls were predicted.
int check_predictions(const std::string& name, const Case& one) {
  const c10::OperatorHandle op = find_operator(name);
  const char* more = std::getenv("POLYTRACE_TEST_LAYOUTS");
  const int layouts = more == nullptr ? kLayouts : std::stoi(more);
  std::mt19937 random(std::hash<std::string>()(name));
  follow::Precedents precedents;
  int predicted = 0;
  for (int layout = 0; layout < layouts; ++layout) {
    const unsigned first_seed = layout == 0 ? 0 : random();
    const unsigned step = layout % 2;
    Sizes sizes;
    for (int draw = 0; draw < kDrawsForALayout; ++draw) {
      sizes = draw_sizes(random, sizes);
      if (random() % 3 == 0) sizes[random() % 2 == 0 ? 0 : random() % kSymbols] = 1;
      unsigned seed = first_seed;
      const auto tape = tape_of(
          op, with_tensors(Invocation(op, one, sizes).stack(), [&](const at::Tensor& tensor) {
            return laid_out(tensor, std::exchange(seed, seed + step));
          }));
      if (!tape || tape->nodes.size() != 1) continue;
      const follow::Prediction prediction = follow::predict(*tape, tape->nodes[0], precedents);
      if (prediction.kind == Kind::New || prediction.kind == Kind::FirstArgument) {
        SCOPED_TRACE(name + " on" + layouts_in(*tape));
        expect_real(prediction, *tape);
        ++predicted;
      }
      follow::learn(*tape, [](c10::Device) { return true; }, precedents);
    }
  }
  return predicted;
}

TEST(Precedents, PredictWhatTheRealOperationsDo) {
  const at::NoGradGuard no_grad;
  // PyTorch warns of each write to an expanded tensor.
  struct : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  std::map<std::string, int> predicted;
  for_each_case([&](const std::string& name, const Case& one) {
    predicted[name] += check_predictions(name, one);
  });
  for (const char* name : {"conv2d", "linear", "group_norm", "scaled_dot_product_attention", "cat",
                           "add.Tensor", "mul_.Tensor", "upsample_nearest2d.vec", "matmul"}) {
    EXPECT_GT(predicted[name], 0) << name;
  }
}

}  // namespace
}  // namespace polytrace::rules::testing
