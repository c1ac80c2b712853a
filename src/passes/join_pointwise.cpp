// Joins what pointwise operations the fused operators have left into runs of one sweep each.
#include "ops/element_of.h"
#include "ops/formula.h"
#include "passes/rewrite.h"

namespace polytrace::passes {
namespace {

namespace formula = ops::formula;

Pattern pointwise_operation() {
  return op(std::string(kCasts) +
            " sigmoid relu "
            "add.Tensor add.Scalar sub.Tensor sub.Scalar mul.Tensor mul.Scalar multiply.Tensor "
            "div.Tensor "
            "div.Scalar rsub.Scalar neg silu gelu square pow.Tensor_Scalar polytrace::pointwise");
}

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

void round_as_stored(const Value& value, Steps& steps) {
  if (value.dtype != at::kFloat)
    steps.push_back({value.dtype == at::kHalf ? formula::kToFloat16 : formula::kToBFloat16});
}

// Some of PyTorch's kernels round a single number to their 16-bit type first, and some do not. All
// keep a plain factor or divisor as it is.
bool may_round_a_number(const Program& program, const Node& node, const Steps& operands) {
  const c10::ScalarType dtype = program[node.results[0]].dtype;
  return dtype != at::kFloat && std::ranges::any_of(operands, [&](const Step& operand) {
           if (operand.input != kNoValue) return program.values[operand.input].dtype != dtype;
           const auto number = static_cast<float>(operand.constant);
           const float rounded =
               dtype == at::kHalf ? float{c10::Half(number)} : float{c10::BFloat16(number)};
           return rounded != number &&
                  (node.find("alpha") != nullptr || &operand == operands.data());
         });
}

// Empty for a form that no formula has.
Steps steps_of(const Program& program, const Node& node) {
  const std::string_view name = node.op.operator_name().name;
  if (name == "polytrace::pointwise") return node.kernel != nullptr ? decode(node) : Steps();
  const auto is_computed = [&](ValueId id) { return ops::is_computed(program.values[id].dtype); };
  if (!all_values(node.arguments, is_computed) || !ops::Backend::takes(program, node)) return {};
  if (is_cast(program, node)) return {{formula::kFirstInput, node.arguments[0].value()}};
  if (node.is(kNeverFails)) return {};  // a copy to another device
  Steps operands;
  for (const Argument& argument :
       std::span(node.arguments).first(std::min<size_t>(node.arguments.size(), 2))) {
    if (argument.value() != kNoValue) operands.push_back({formula::kFirstInput, argument.value()});
    if (const auto number = argument.number())
      operands.push_back({formula::kConstant, kNoValue, *number});
  }
  const Argument* alpha = node.find("alpha");
  if (operands.empty() || (alpha != nullptr && !alpha->is(1)) ||
      may_round_a_number(program, node, operands))
    return {};
  const Step x = operands[0];
  if (name == "aten::neg") return {x, {formula::kConstant, kNoValue, -1}, {'*'}};
  if (name == "aten::silu") return {x, {formula::kSilu}};
  if (name == "aten::sigmoid") return {x, {formula::kSigmoid}};
  if (name == "aten::relu") return {x, {formula::kRelu}};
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

struct Formula {
  Argument inputs{Argument::Kind::ValueList};
  std::string text;
  std::vector<double> constants;
};

// `formula` may come with its first inputs.
std::optional<Formula> encode(const Steps& steps, Formula formula = {}) {
  auto& inputs = formula.inputs.values;
  for (const Step& step : steps) {
    const auto index = std::ranges::find(inputs, step.input) - inputs.begin();
    if (step.input != kNoValue && index == std::ssize(inputs)) inputs.push_back(step.input);
    if (step.code == formula::kConstant) formula.constants.push_back(step.constant);
    formula.text +=
        step.input == kNoValue ? step.code : static_cast<char>(formula::kFirstInput + index);
  }
  if (!formula::is_valid(formula.text, inputs.size(), formula.constants.size())) return {};
  return formula;
}

// Arithmetic in float32 gives eager's bits. The activations give only its digits, and so does a
// quotient on a GPU, where eager multiplies by a constant's reciprocal.
bool rounds_as_eager(const Program& program, const Node& root, const Steps& steps) {
  const Value& result = program[root.results[0]];
  const std::string_view exact = result.device.is_cpu() ? "+-*/#QR" : "+-*#QR";
  return result.dtype == at::kFloat && std::ranges::all_of(steps, [&](const Step& step) {
           return step.input != kNoValue ? program.values[step.input].dtype == at::kFloat
                                         : exact.find(step.code) != exact.npos;
         });
}

// The node that makes an input of the root for it alone. A smaller one would be computed again for
// each element that it is broadcast to.
const Node* private_producer(const Match& match, ValueId input) {
  const Program& program = match.program();
  const Node* producer = match.editor().producer(Argument::of_value(input));
  const auto is_root = [&](const Node* user) { return user == &match.root(); };
  return producer != nullptr && std::ranges::all_of(match.editor().users(input), is_root) &&
                 !match.editor().keeps_layout(input) &&
                 program.values[input].element_count() ==
                     program[match.root().results[0]].element_count()
             ? producer
             : nullptr;
}

bool join_pointwise(Match& match, const Context& context) {
  static const Pattern kProducer = pointwise_operation();
  const Program& program = match.program();
  const Node& root = match.root();
  const Steps outer = steps_of(program, root);
  for (auto use = outer.begin(); use != outer.end(); ++use) {
    const Node* producer = private_producer(match, use->input);
    if (producer == nullptr || !kProducer.admits(*producer) ||
        std::ranges::count(outer, use->input, &Step::input) != 1) {
      continue;
    }
    Steps steps = steps_of(program, *producer);
    if (steps.empty()) continue;
    round_as_stored(program.values[use->input], steps);
    steps.insert(steps.begin(), outer.begin(), use);
    steps.insert(steps.end(), std::next(use), outer.end());
    const auto run = encode(steps);
    if (!run || (context.is_rounding_sensitive(root) && !rounds_as_eager(program, root, steps)))
      continue;
    match.absorb(*producer);
    const Value& first = program.values[run->inputs.values[0]];
    return match.replace_with(make_node(
        "polytrace::pointwise", {{"inputs", run->inputs},
                                 {"formula", run->text},
                                 {"constants", run->constants},
                                 {"dtype", type_unless_like(program[root.results[0]], first)}}));
  }
  return false;
}

// A linear layer applies the run to its sums while they are cached.
bool fuse_epilogue(Match& match, const Context& context) {
  static const Pattern kLayer = op("polytrace::linear");
  const Program& program = match.program();
  const Node& root = match.root();
  const Value& result = program[root.results[0]];
  const Steps steps = steps_of(program, root);
  // Of several layers the last, so that no layer's input lives longer than it did.
  const Node* layer = nullptr;
  for (const Step& step : steps) {
    const Node* producer = private_producer(match, step.input);
    if (producer != nullptr && kLayer.admits(*producer) &&
        (layer == nullptr || match.editor().precedes(*layer, *producer))) {
      layer = producer;
    }
  }
  if (layer == nullptr || !(*layer)["epilogue"].constant.toStringRef().empty() ||
      program[layer->results[0]].sizes != result.sizes ||
      (context.is_rounding_sensitive(root) && !rounds_as_eager(program, root, steps))) {
    return false;
  }
  Steps rounded;
  for (const Step& step : steps) {
    rounded.push_back(step);
    if (step.input == layer->results[0].value())
      round_as_stored(program[layer->results[0]], rounded);
  }
  auto run = encode(rounded, {{Argument::Kind::ValueList, {}, {layer->results[0].value()}}});
  if (!run) return false;
  run->inputs.values.erase(run->inputs.values.begin());
  match.absorb(*layer);
  return formula::fits_epilogue(run->text, run->inputs.values.size(), result.rank()) &&
         match.replace_with(with(
             *layer,
             {{"operands", run->inputs}, {"epilogue", run->text}, {"constants", run->constants}}));
}

}  // namespace

Rewrites joining_pointwise() { return {{"join_pointwise", pointwise_operation(), join_pointwise}}; }

Rewrites fusing_epilogues() { return {{"fuse_epilogue", pointwise_operation(), fuse_epilogue}}; }

}  // namespace polytrace::passes
