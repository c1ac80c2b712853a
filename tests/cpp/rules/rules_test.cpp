// Each shape rule, and each claim that layout makes no difference, against the real operation,
// called through the dispatcher.
#include <ATen/Context.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/zeros.h>
#include <gtest/gtest.h>

#include <random>
#include <set>
#include <sstream>

#include "cases.h"
#include "ir/program.h"
#include "rules/shape_rules.h"

namespace polytrace::rules::testing {
namespace {

using guards::Expr;
using ir::find_operator;
using Sizes = std::vector<int64_t>;

std::vector<std::string> words(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<std::string>(stream), {}};
}

Sizes evaluate(const Shape& shape, const Sizes& sizes) {
  Sizes values;
  for (const Expr& size : shape) values.push_back(std::get<int64_t>(size.evaluate(sizes)));
  return values;
}

c10::TypePtr without_optional(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type;
}

c10::IValue typed(const c10::TypePtr& type, guards::Number number) {
  const double real = std::visit([](auto value) { return static_cast<double>(value); }, number);
  if (type->kind() == c10::TypeKind::BoolType) return real != 0;
  if (type->kind() == c10::TypeKind::FloatType) return real;
  return std::visit([](auto value) { return c10::IValue(value); }, number);
}

std::vector<Expr> as_constants(const c10::IValue& value) {
  if (value.isBool()) return {Expr::constant(value.toBool())};
  if (value.isDouble()) return {Expr::constant(value.toDouble())};
  if (value.isInt()) return {value.toInt()};
  if (!value.isIntList()) return {};
  const Sizes list = value.toIntVector();
  return {list.begin(), list.end()};
}

// What an argument gets when neither the case nor the schema names a value.
c10::IValue filler(const c10::Argument& argument) {
  switch (argument.real_type()->kind()) {
    case c10::TypeKind::OptionalType:
      return {};
    case c10::TypeKind::ScalarTypeType:
      return c10::kDouble;
    case c10::TypeKind::DeviceObjType:
      return c10::Device(c10::kCPU);
    case c10::TypeKind::ListType:
      return Sizes{1};
    case c10::TypeKind::BoolType:
      return false;
    default:
      return typed(argument.type(), int64_t{1});
  }
}

// One case's call of one operator at concrete sizes, in both forms.
class Invocation {
 public:
  Invocation(const c10::OperatorHandle& op, const Case& one, Sizes sizes)
      : op_(op), sizes_(std::move(sizes)) {
    std::span<const TensorSpec> tensors = one.tensors;
    const auto is_tensor = [](const c10::Argument& argument) {
      return argument.type()->kind() == c10::TypeKind::TensorType;
    };
    const size_t single = std::ranges::count_if(op.schema().arguments(), is_tensor);
    for (const c10::Argument& argument : op.schema().arguments()) {
      const c10::TypePtr type = without_optional(argument.type());
      const bool is_list = type->kind() == c10::TypeKind::ListType;
      const c10::TypePtr element = is_list ? type->containedType(0) : type;
      const auto option = one.options.find(argument.name());
      if (without_optional(element)->kind() == c10::TypeKind::TensorType) {
        const size_t count = std::min(tensors.size(), is_list ? one.tensors.size() - single : 1);
        add_tensors(tensors.first(count), element, is_list);
        tensors = tensors.subspan(count);
      } else if (option != one.options.end()) {
        add_option(option->second, element, is_list);
      } else {
        const c10::IValue value = argument.default_value().value_or(filler(argument));
        add({value, as_constants(value), {}}, value);
      }
    }
  }

  // The sizes of the results, unless the operation refuses the call.
  std::optional<std::vector<Sizes>> run() const {
    torch::jit::Stack stack = stack_;
    try {
      op_.callBoxed(stack);
    } catch (const std::exception&) {
      return std::nullopt;
    }
    std::vector<Sizes> results;
    for (const c10::IValue& value : stack) {
      for (const at::Tensor& tensor :
           value.isTensor() ? std::vector{value.toTensor()} : value.toTensorVector()) {
        results.push_back(tensor.sizes().vec());
      }
    }
    return results;
  }

  const torch::jit::Stack& stack() const { return stack_; }

  std::vector<SymbolicArgument> arguments;
  std::vector<guards::Number> signature;  // Every size and number that the call depends on.

 private:
  void add(SymbolicArgument symbolic, c10::IValue real) {
    arguments.push_back(std::move(symbolic));
    stack_.push_back(std::move(real));
  }

  void add_tensors(std::span<const TensorSpec> specs, const c10::TypePtr& element, bool is_list) {
    SymbolicArgument symbolic;
    c10::impl::GenericList list(element);
    for (const TensorSpec& spec : specs) {
      if (spec.holds == Holds::Nothing) {
        symbolic.tensors.emplace_back();
        list.emplace_back();
        continue;
      }
      const auto dtype = std::array{c10::kFloat, c10::kLong, c10::kBool, c10::kComplexFloat}.at(
          static_cast<size_t>(spec.holds));
      const Sizes shape = evaluate(spec.shape, sizes_);
      signature.insert(signature.end(), shape.begin(), shape.end());
      symbolic.tensors.emplace_back(SymbolicTensor{spec.shape, dtype});
      list.emplace_back(dtype == c10::kLong ? at::zeros(shape, dtype) : at::ones(shape, dtype));
    }
    add(std::move(symbolic), is_list        ? c10::IValue(list)
                             : list.empty() ? c10::IValue()
                                            : list.get(0));
  }

  void add_option(const Option& option, const c10::TypePtr& element, bool is_list) {
    if (!option.text.empty()) return add({option.text, {}, {}}, option.text);
    c10::impl::GenericList list(element->kind() == c10::TypeKind::SymIntType ? c10::IntType::get()
                                                                             : element);
    for (const Expr& number : option.numbers) {
      signature.push_back(number.evaluate(sizes_));
      list.push_back(typed(element, signature.back()));
    }
    const c10::IValue value = is_list ? c10::IValue(list) : list.get(0);
    add({value, option.numbers, {}}, value);
  }

  c10::OperatorHandle op_;
  Sizes sizes_;
  torch::jit::Stack stack_;
};

// Half of the sizes stay as they are in `near`, and some become equal, as guards often demand.
Sizes draw_sizes(std::mt19937& random, Sizes near) {
  const bool is_fresh = near.empty();
  near.resize(kSymbols);
  const auto shared = static_cast<int64_t>(1 + random() % 9);
  for (int64_t& size : near) {
    if (is_fresh || random() % 2 == 0)
      size = random() % 3 == 0 ? shared : static_cast<int64_t>(1 + random() % 9);
  }
  return near;
}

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

// The rules without a case of their own must be for operators that work element by element.
void for_each_case(const std::function<void(const std::string&, const Case&)>& visit) {
  std::set<std::string> covered;
  for (const Case& one : cases()) {
    for (const std::string& name : words(one.operators)) visit(*covered.insert(name).first, one);
  }
  for (const c10::OperatorName& full_name : operators_with_rules()) {
    // The gather needs several ranks, which the Python tests start.
    if (!full_name.name.starts_with("aten::")) continue;
    const std::string name = c10::toString(full_name).substr(std::string_view("aten::").size());
    if (covered.contains(name)) continue;
    const Case of_floats = pointwise_case(name, Holds::Floats);
    const bool takes_floats =
        Invocation(find_operator(name), of_floats, Sizes(kSymbols, 2)).run().has_value();
    visit(name, takes_floats ? of_floats : pointwise_case(name, Holds::Indices));
  }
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

template <class Change>
torch::jit::Stack with_tensors(torch::jit::Stack stack, const Change& change) {
  for (c10::IValue& value : stack) {
    if (value.isTensor()) value = change(value.toTensor());
    if (!value.isTensorList()) continue;
    std::vector<at::Tensor> list = value.toTensorVector();
    std::ranges::transform(list, list.begin(), change);
    value = list;
  }
  return stack;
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

TEST(Layouts, MakeNoDifferenceToResamplingUnlessItsFactorIsAFraction) {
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
                  factor == std::floor(factor));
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
