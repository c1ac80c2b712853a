// Turns single operations of ATen, however they are spelled, into fused operators.
#include "ops/element_of.h"
#include "ops/fp8_linear.h"
#include "ops/int8_product.h"
#include "ops/row_scales.h"
#include "passes/rewrite.h"

namespace polytrace::passes {
namespace {

// One for each side of the kernel. A list of one stands for all.
std::vector<int64_t> per_side(const Argument& list, size_t sides) {
  std::vector<int64_t> values = list.constant.toIntVector();
  values.resize(sides, values.back());
  return values;
}

// Before and after each side.
std::vector<int64_t> padding_of(const Argument& given, std::span<const int64_t> kernel) {
  std::vector<int64_t> padding;
  for (size_t i = 0; i < kernel.size(); ++i) {
    if (!given.constant.isString()) {
      padding.insert(padding.end(), 2, per_side(given, kernel.size())[i]);
    } else if (given.constant.toStringRef() == "valid") {
      padding.insert(padding.end(), 2, 0);
    } else {
      padding.insert(padding.end(), {(kernel[i] - 1) / 2, kernel[i] / 2});
    }
  }
  return padding;
}

// A convolution whose result is compared or divided by, as a mask's is, keeps eager's rounding.
bool recognize_convolution(Match& match, const Context& context) {
  const Node& conv = match.root();
  const auto& weight = match.sizes(conv["weight"]);
  if ((weight.size() != 4 && weight.size() != 5) ||
      match.sizes(conv["input"]).size() != weight.size() || context.is_rounding_sensitive(conv)) {
    return false;
  }
  const std::span kernel(weight.begin() + 2, weight.end());
  return per_side(conv["dilation"], kernel.size()) == std::vector<int64_t>(kernel.size(), 1) &&
         match.replace_with(
             make_node(kernel.size() == 2 ? "polytrace::conv2d" : "polytrace::conv3d",
                       {{"input", conv["input"]},
                        {"weight", conv["weight"]},
                        {"bias", conv["bias"]},
                        {"stride", per_side(conv["stride"], kernel.size())},
                        {"padding", padding_of(conv["padding"], kernel)}}));
}

// It has a matrix of weights, and a vector of biases if any.
bool is_plain_layer(const Match& match, const Node& layer) {
  const auto& weight = match.sizes(layer["weight"]);
  return weight.size() == 2 &&
         (layer["bias"].is_none() || match.sizes(layer["bias"]) == c10::DimVector{weight[0]});
}

Node like_layer(std::string_view name, const Node& layer) {
  return make_node(
      name, {{"input", layer["input"]}, {"weight", layer["weight"]}, {"bias", layer["bias"]}});
}

bool recognize_linear(Match& match, const Context& /*context*/) {
  return is_plain_layer(match, match.root()) &&
         match.replace_with(like_layer("polytrace::linear", match.root()));
}

bool use_fp8(Match& match, const Context& context) {
  const Node& layer = match.root();
  const Value& result = match.program()[layer.results[0]];
  const auto fits = [](int64_t side) { return side > 0 && side % ops::kFp8Multiple == 0; };
  return context.precision == Precision::Fp8 && is_plain_layer(match, layer) &&
         std::ranges::all_of(match.sizes(layer["weight"]), fits) && result.element_count() > 0 &&
         ops::has_fp8_products(result.device, result.dtype) &&
         match.replace_with(
             with(like_layer("polytrace::fp8_linear", layer), {{"dtype", result.dtype}}));
}

bool use_int8(Match& match, const Context& context) {
  const Node& layer = match.root();
  if (context.precision != Precision::Int8 || !is_plain_layer(match, layer)) return false;
  const Value& input = match.program()[layer["input"]];
  const int64_t filters = match.sizes(layer["weight"])[0];
  const int64_t depth = input.sizes.back();
  return (input.device.is_cpu() || input.device.is_cuda()) && ops::is_computed(input.dtype) &&
         input.dtype == match.program()[layer.results[0]].dtype && depth > 0 &&
         depth % ops::kRotatedColumns == 0 && depth <= ops::kMostInt8Depth && filters > 0 &&
         filters % ops::kInt8FilterMultiple == 0 &&
         input.element_count() >= ops::kLeastInt8Rows * depth &&
         match.replace_with(with(like_layer("polytrace::linear", layer), {{"int8", true}}));
}

// Query, key and value: a layer whose result is split into heads, and can be part of a wider one.
bool is_projection(const Match& match, const Node& layer) {
  constexpr int64_t kPartMultiple = 8;  // keeps each part aligned as attention's kernels need it
  static const Pattern kSplit = op("view reshape unflatten.int");
  const ValueId result = layer.results[0].value();
  const auto users = match.editor().users(result);
  return is_plain_layer(match, layer) && match.sizes(layer["weight"])[0] % kPartMultiple == 0 &&
         users.size() == 1 && kSplit.admits(*users[0]) && !match.editor().keeps_layout(result);
}

// The weights are joined on every call, so that nothing can go stale.
bool merge_projections(Match& match, const Context& context) {
  const Program& program = match.program();
  const Node& first = match.root();
  const Value& input = program[first["input"]];
  const int64_t columns = input.sizes.back();
  if (input.element_count() < context.backend->rows_to_repay_joining * columns * columns ||
      !is_projection(match, first)) {
    return false;
  }
  for (const Node* other : match.editor().users(first["input"].value())) {
    if (other->op == first.op && match.editor().precedes(first, *other) &&
        (*other)["input"].value() == first["input"].value() &&
        (*other)["bias"].is_none() == first["bias"].is_none() &&
        program[(*other)["weight"]].dtype == program[first["weight"]].dtype &&
        ops::Backend::takes(program, *other) && is_projection(match, *other)) {
      match.absorb(*other);
    }
  }
  const auto gather = [&](const auto& pick) {
    Argument list{Argument::Kind::ValueList};
    for (const Node* layer : match.edit().removed) list.values.push_back(pick(*layer).value());
    return list;
  };
  const Argument parts = gather([](const Node& layer) { return layer.results[0]; });
  if (parts.values.size() == 1) return false;
  std::vector<int64_t> widths;
  for (const ValueId part : parts.values) widths.push_back(program.values[part].sizes.back());
  const int64_t total = std::reduce(widths.begin(), widths.end());

  Node product = first;
  for (const char* name : {"weight", "bias"}) {
    if (first[name].is_none()) continue;
    const Argument list = gather([&](const Node& layer) { return layer[name]; });
    product = with(product, {{name, match.add(make_node("cat", {{"tensors", list}}),
                                              resized(program[first[name]], 0, total))}});
  }
  const Argument whole =
      match.add(product, resized(program[first.results[0]], input.rank() - 1, total));
  return match.replace_with(
      make_node("split_with_sizes", {{"self", whole}, {"split_sizes", widths}, {"dim", -1}}),
      {parts});
}

Node like_norm(std::string_view name, const Node& norm) {
  return make_node(name, {{"input", norm["input"]},
                          {"weight", norm["weight"]},
                          {"shift", norm["bias"]},
                          {"eps", norm["eps"]}});
}

bool recognize_group_norm(Match& match, const Context& /*context*/) {
  const Node& norm = match.root();
  const auto& sizes = match.sizes(norm["input"]);
  const bool is_native = norm.find("group") != nullptr;
  return !normalizes_by_layout(match.program(), norm) && sizes.size() >= 3 &&
         (!is_native || (norm["N"].is(sizes[0]) && norm["C"].is(sizes[1]))) &&
         match.replace_with(with(like_norm("polytrace::group_norm", norm),
                                 {{"groups", norm[is_native ? "group" : "num_groups"]}}));
}

bool recognize_layer_norm(Match& match, const Context& /*context*/) {
  return match.root()["normalized_shape"].constant.toListRef().size() == 1 &&
         match.replace_with(like_norm("polytrace::layer_norm", match.root()));
}

bool replace_with_rms_norm(Match& match, const Argument& input, const Argument& weight,
                           double eps) {
  const Argument narrow = before_widening(match, input);
  const Value& result = match.program()[match.root().results[0]];
  return match.replace_with(make_node(
      "polytrace::rms_norm", {{"input", narrow},
                              {"weight", weight},
                              {"eps", eps},
                              {"dtype", type_unless_like(result, match.program()[narrow])}}));
}

// PyTorch's releases differ in the `eps` that they give 16-bit types by default.
bool recognize_rms_norm(Match& match, const Context& /*context*/) {
  const Node& norm = match.root();
  return norm["normalized_shape"].constant.toListRef().size() == 1 &&
         (!norm["eps"].is_none() || match.program()[norm["input"]].dtype == at::kFloat) &&
         replace_with_rms_norm(
             match, norm["input"], norm["weight"],
             norm["eps"].number().value_or(std::numeric_limits<float>::epsilon()));
}

// x * rsqrt(mean(x^2) + eps), with the squares in float32, where they do not overflow.
bool recognize_spelled_rms_norm(Match& match, const Context& /*context*/) {
  const Node& mean = match.node("mean");
  const Value& squared = match.program()[match["squared"]];
  const auto eps = match.node("sum")["other"].number();
  const auto dims = mean["dim"].is_none() ? c10::DimVector() : mean["dim"].constant.toDimVector();
  return eps && squared.dtype == at::kFloat && squared.rank() > 0 && dims.size() == 1 &&
         (dims[0] == -1 || dims[0] == squared.rank() - 1) &&
         before_widening(match, match["squared"]).value() ==
             before_widening(match, match["x"]).value() &&
         replace_with_rms_norm(match, match["x"], {}, *eps);
}

Pattern spelled_rms_norm() {
  const Pattern squares = op("pow.Tensor_Scalar square", {{"self", "squared"}, {"exponent", 2}});
  const Pattern mean =
      op("mean.dim", {{"self", squares}, {"keepdim", 1}, {"dtype", kNone}}).as("mean");
  const Pattern sum = op("add.Tensor add.Scalar", {{"self", mean}, {"alpha", 1}}).as("sum");
  return op("mul.Tensor", {{"self", "x"}, {"other", op("rsqrt", {{"self", sum}})}});
}

// x / max(|x|, least_length). In float16 eager's length overflows, and its least length vanishes.
bool recognize_normalize(Match& match, const Context& context) {
  const Argument& dim = match.node("length")["dim"];
  const auto dims = dim.is_none() ? c10::DimVector() : dim.constant.toDimVector();
  const double least_length = match.node("divisor")["min"].number().value_or(0);
  const Argument narrow = before_widening(match, match["x"]);
  const Value& result = match.program()[match.root().results[0]];
  return dims.size() == 1 && least_length >= std::numeric_limits<float>::min() &&
         result.dtype != at::kHalf && !context.is_rounding_sensitive(match.root()) &&
         match.replace_with(
             make_node("polytrace::normalize",
                       {{"input", narrow},
                        {"dim", dims[0]},
                        {"least_length", least_length},
                        {"dtype", type_unless_like(result, match.program()[narrow])}}));
}

Pattern spelled_normalize() {
  const Pattern length = op("linalg_vector_norm norm.ScalarOpt_dim",
                            {{"self", "x"}, {"ord", 2}, {"p", 2}, {"keepdim", 1}, {"dtype", kNone}})
                             .as("length");
  const Pattern divisor = op("clamp_min", {{"self", length}}).as("divisor");
  return op("div.Tensor",
            {{"self", "x"}, {"other", op("expand_as", {{"self", divisor}, {"other", "x"}})}});
}

bool recognize_attention(Match& match, const Context& /*context*/) {
  const Node& attention = match.root();
  const auto& query = match.sizes(match["query"]);
  const auto& key = match.sizes(match["key"]);
  const auto& value = match.sizes(match["value"]);
  if (query.size() != 4 || key.size() != 4 || value.size() != 4) return false;
  const bool unfused = attends_unfused(match.program(), attention);
  const bool is_causal = attention["is_causal"].is(1);
  const bool shares_heads = attention["enable_gqa"].is(1) && key[1] > 0 && query[1] % key[1] == 0;
  const auto list = [&](const char* name) {
    return Argument{Argument::Kind::ValueList, {}, {match[name].value()}};
  };
  return key[0] == query[0] && (key[1] == query[1] || shares_heads) && key[3] == query[3] &&
         std::equal(key.begin(), key.end() - 1, value.begin()) &&
         (attention["attn_mask"].is_none() || !(unfused || is_causal)) &&
         (!is_causal || (query[2] >= key[2] && attention["scale"].number().value_or(1) > 0)) &&
         match.replace_with(
             make_node("polytrace::attention", {{"queries", list("query")},
                                                {"keys", list("key")},
                                                {"values", list("value")},
                                                {"scale", attention["scale"]},
                                                {"unfused", c10::IValue(unfused)},
                                                {"mask", attention["attn_mask"]},
                                                {"causal", c10::IValue(is_causal)}}));
}

// For a model that calls a fused operator itself.
bool use_kernel(Match& match, const Context& /*context*/) {
  const Node& node = match.root();
  return node.kernel == nullptr && match.replace_with(node, node.results);
}

}  // namespace

Rewrites recognizing() {
  return {
      {"merge_projections", op("linear"), merge_projections},
      {"use_fp8", op("linear"), use_fp8, Scope::Anywhere},
      {"use_int8", op("linear"), use_int8, Scope::Anywhere},
      {"recognize_linear", op("linear"), recognize_linear},
      {"recognize_convolution",
       op("conv2d conv2d.padding conv3d conv3d.padding convolution _convolution "
          "_convolution.deprecated _convolution_mode",
          {{"groups", 1}, {"transposed", 0}}),
       recognize_convolution},
      {"recognize_group_norm", op("group_norm native_group_norm"), recognize_group_norm},
      {"recognize_layer_norm", op("layer_norm native_layer_norm"), recognize_layer_norm},
      {"recognize_rms_norm", op("rms_norm"), recognize_rms_norm},
      {"recognize_rms_norm", spelled_rms_norm(), recognize_spelled_rms_norm},
      {"recognize_normalize", spelled_normalize(), recognize_normalize},
      {"recognize_attention",
       op("scaled_dot_product_attention",
          {{"query", "query"}, {"key", "key"}, {"value", "value"}, {"dropout_p", 0}}),
       recognize_attention},
      {"use_kernel", kFused, use_kernel},
  };
}

}  // namespace polytrace::passes
