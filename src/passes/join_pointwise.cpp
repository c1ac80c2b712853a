// Joins what pointwise operations the fused operators have left into runs of one sweep each.
#include "ops/formula.h"
#include "passes/rewrite.h"

namespace polytrace::passes {
namespace {

namespace formula = ops::formula;

constexpr std::string_view kPointwise =
    "add.Tensor add.Scalar sub.Tensor sub.Scalar mul.Tensor mul.Scalar multiply.Tensor div.Tensor "
    "div.Scalar rsub.Scalar neg silu gelu square pow.Tensor_Scalar polytrace::pointwise";
constexpr size_t kLongestFormula = 32;

struct Step {
  char code;
  ValueId input = kNoValue;
  double constant = 0;
};
using Steps = std::vector<Step>;

Steps decode(const Node& run) {
  Steps steps;
  const auto constants = run["constants"].constant.toDoubleVector();
  auto constant = constants.begin();
  for (const char code : run["formula"].constant.toStringRef()) {
    const auto input = formula::input_of(code);
    steps.push_back({code, input ? run["inputs"].values[*input] : kNoValue,
                     code == formula::kConstant ? *constant++ : 0});
  }
  return steps;
}

// Empty for a form that no formula has.
Steps steps_of(const Node& node) {
  const std::string_view name = node.op.operator_name().name;
  if (name == "polytrace::pointwise") return node.kernel != nullptr ? decode(node) : Steps();
  Steps operands;
  for (const Argument& argument :
       std::span(node.arguments).first(std::min<size_t>(node.arguments.size(), 2))) {
    if (argument.value() != kNoValue) operands.push_back({formula::kFirstInput, argument.value()});
    if (const auto number = argument.number())
      operands.push_back({formula::kConstant, kNoValue, *number});
  }
  const Argument* alpha = node.find("alpha");
  if (operands.empty() || (alpha != nullptr && !alpha->is(1))) return {};
  const Step x = operands[0];
  if (name == "aten::neg") return {x, {formula::kConstant, kNoValue, -1}, {'*'}};
  if (name == "aten::silu") return {x, {formula::kSilu}};
  if (name == "aten::gelu")
    return {x,
            {node["approximate"].constant.toStringRef() == "none" ? formula::kGelu
                                                                  : formula::kTanhGelu}};
  if (name == "aten::square") return {x, {formula::kSquare}};
  if (name == "aten::pow") return node["exponent"].is(2) ? Steps{x, {formula::kSquare}} : Steps();
  if (operands.size() != 2) return {};
  if (name == "aten::rsub") return {operands[1], x, {'-'}};
  return {x,
          operands[1],
          {name == "aten::add"   ? '+'
           : name == "aten::sub" ? '-'
           : name == "aten::div" ? '/'
                                 : '*'}};
}

std::optional<Node> encode(const Steps& steps) {
  Argument inputs{Argument::Kind::ValueList};
  std::string text;
  std::vector<double> constants;
  for (const Step& step : steps) {
    const auto index = std::ranges::find(inputs.values, step.input) - inputs.values.begin();
    if (step.input != kNoValue && index == std::ssize(inputs.values))
      inputs.values.push_back(step.input);
    if (step.code == formula::kConstant) constants.push_back(step.constant);
    text += step.input == kNoValue ? step.code : static_cast<char>(formula::kFirstInput + index);
  }
  if (text.size() > kLongestFormula ||
      !formula::is_valid(text, inputs.values.size(), constants.size()))
    return std::nullopt;
  return make_node("polytrace::pointwise",
                   {{"inputs", inputs}, {"formula", text}, {"constants", constants}});
}

// Arithmetic gives eager's bits, and the activations only its digits.
bool rounds_as_eager(const Steps& steps) {
  return std::ranges::none_of(steps, [](const Step& step) {
    return step.code == formula::kSilu || step.code == formula::kGelu ||
           step.code == formula::kTanhGelu;
  });
}

bool join_pointwise(Match& match, const Context& context) {
  static const Pattern kProducer = op(kPointwise);
  const Program& program = match.program();
  const ValueId result = match.root().results[0].value();
  const Steps outer = steps_of(match.root());
  for (auto use = outer.begin(); use != outer.end(); ++use) {
    const Node* producer = match.editor().producer(Argument::of_value(use->input));
    // A smaller operand would be computed again for each element that it is broadcast to.
    if (producer == nullptr || !kProducer.admits(*producer) ||
        match.editor().users(use->input).size() != 1 ||
        std::ranges::count(outer, use->input, &Step::input) != 1 ||
        match.editor().keeps_layout(use->input) ||
        program.values[use->input].element_count() != program.values[result].element_count() ||
        !context.backend->takes(program, *producer)) {
      continue;
    }
    Steps steps = steps_of(*producer);
    if (steps.empty()) continue;
    steps.insert(steps.begin(), outer.begin(), use);
    steps.insert(steps.end(), std::next(use), outer.end());
    auto run = encode(steps);
    if (!run || (context.rounding_sensitive[result] && !rounds_as_eager(steps))) continue;
    match.absorb(*producer);
    return match.replace_with(*std::move(run));
  }
  return false;
}

}  // namespace

Rewrites joining_pointwise() { return {{"join_pointwise", op(kPointwise), join_pointwise}}; }

}  // namespace polytrace::passes
