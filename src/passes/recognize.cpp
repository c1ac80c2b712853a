// Turns single operations of ATen, however they are spelled, into fused operators.
#include "ops/fp8_linear.h"
#include "passes/rewrite.h"

namespace polytrace::passes {
namespace {

// A list of one stands for both sides.
std::array<int64_t, 2> pair_in(const Argument& list) {
  const auto values = list.constant.toDimVector();
  return {values.front(), values.back()};
}

std::vector<int64_t> padding_of(const Match& match, const Node& conv) {
  if (!conv["padding"].constant.isString()) {
    const auto [rows, columns] = pair_in(conv["padding"]);
    return {rows, rows, columns, columns};
  }
  if (conv["padding"].constant.toStringRef() == "valid") return {0, 0, 0, 0};
  const auto& kernel = match.sizes(conv["weight"]);
  return {(kernel[2] - 1) / 2, kernel[2] / 2, (kernel[3] - 1) / 2, kernel[3] / 2};
}

// A convolution whose result is compared or divided by, as a mask's is, keeps eager's rounding.
bool recognize_convolution(Match& match, const Context& context) {
  const Node& conv = match.root();
  if (match.sizes(conv["input"]).size() != 4 || match.sizes(conv["weight"]).size() != 4 ||
      pair_in(conv["dilation"]) != std::array<int64_t, 2>{1, 1} ||
      context.rounding_sensitive[conv.results[0].value()]) {
    return false;
  }
  const auto [down, across] = pair_in(conv["stride"]);
  return match.replace_with(make_node("polytrace::conv2d", {{"input", conv["input"]},
                                                            {"weight", conv["weight"]},
                                                            {"bias", conv["bias"]},
                                                            {"stride", std::vector{down, across}},
                                                            {"padding", padding_of(match, conv)}}));
}

bool recognize_convolution_3d(Match& match, const Context& context) {
  const Node& conv = match.root();
  const auto three = [&](std::string_view name) {
    auto values = conv[name].constant.toDimVector();
    values.resize(3, values.back());
    return std::vector(values.begin(), values.end());
  };
  if (match.sizes(conv["input"]).size() != 5 || match.sizes(conv["weight"]).size() != 5 ||
      three("dilation") != std::vector<int64_t>(3, 1) ||
      context.rounding_sensitive[conv.results[0].value()]) {
    return false;
  }
  std::vector<int64_t> padding;
  for (const int64_t side : three("padding")) padding.insert(padding.end(), 2, side);
  return match.replace_with(make_node("polytrace::conv3d", {{"input", conv["input"]},
                                                            {"weight", conv["weight"]},
                                                            {"bias", conv["bias"]},
                                                            {"stride", three("stride")},
                                                            {"padding", padding}}));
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

// Query, key and value: a layer whose result is split into heads, and can be part of a wider one.
bool is_projection(const Match& match, const Node& layer) {
  constexpr int64_t kPartMultiple = 8;  // keeps each part aligned as attention's kernels need it
  static const Pattern kSplit = op("view reshape unflatten.int");
  const ValueId result = layer.results[0].value();
  const auto users = match.editor().users(result);
  return is_plain_layer(match, layer) && match.sizes(layer["weight"])[0] % kPartMultiple == 0 &&
         users.size() == 1 && kSplit.admits(*users[0]) && !match.editor().keeps_layout(result);
}

// Contiguous, and like `part` but for the size of one dimension.
Metadata widened(Metadata part, int64_t dim, int64_t size) {
  part.sizes[dim] = size;
  part.requires_grad = false;
  for (int64_t i = part.rank() - 1, stride = 1; i >= 0; stride *= part.sizes[i--])
    part.strides[i] = stride;
  return part;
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
        context.backend->takes(program, *other) && is_projection(match, *other)) {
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
                                              widened(program[first[name]], 0, total))}});
  }
  const Argument whole =
      match.add(product, widened(program[first.results[0]], input.rank() - 1, total));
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

bool recognize_attention(Match& match, const Context& /*context*/) {
  const auto& query = match.sizes(match["query"]);
  const auto& key = match.sizes(match["key"]);
  const auto& value = match.sizes(match["value"]);
  const auto has_its_heads = [&](const c10::DimVector& sizes) {
    return sizes.size() == 4 && sizes[0] == query[0] && sizes[1] == query[1];
  };
  return query.size() == 4 && has_its_heads(key) && has_its_heads(value) && key[2] == value[2] &&
         key[3] == query[3] &&
         match.replace_with(make_node(
             "polytrace::attention",
             {{"query", match["query"]},
              {"key", match["key"]},
              {"value", match["value"]},
              {"scale", match.root()["scale"]},
              {"unfused", c10::IValue(ir::attends_unfused(match.program(), match.root()))}}));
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
      {"recognize_linear", op("linear"), recognize_linear},
      {"recognize_convolution",
       op("conv2d conv2d.padding convolution _convolution _convolution.deprecated "
          "_convolution_mode",
          {{"groups", 1}, {"transposed", 0}}),
       recognize_convolution},
      {"recognize_convolution",
       op("conv3d convolution _convolution _convolution.deprecated",
          {{"groups", 1}, {"transposed", 0}}),
       recognize_convolution_3d},
      {"recognize_group_norm", op("group_norm native_group_norm"), recognize_group_norm},
      {"recognize_layer_norm", op("layer_norm native_layer_norm"), recognize_layer_norm},
      {"recognize_attention",
       op("scaled_dot_product_attention", {{"query", "query"},
                                           {"key", "key"},
                                           {"value", "value"},
                                           {"attn_mask", kNone},
                                           {"dropout_p", 0},
                                           {"is_causal", 0}}),
       recognize_attention},
      {"use_kernel", kFused, use_kernel},
  };
}

}  // namespace polytrace::passes
