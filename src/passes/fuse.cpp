// Lets a fused operator do the work of its neighbours. A backend takes the forms that it supports.
#include "passes/rewrite.h"

namespace polytrace::passes {
namespace {

bool is_empty(const Argument& list) { return list.constant.toListRef().empty(); }

bool fuse_norm_silu(Match& match, const Context& /*context*/) {
  return match.replace_with(with(match.node("norm"), {{"silu", true}}));
}

bool fold_padding(Match& match, const Context& /*context*/) {
  const Node& conv = match.root();
  const auto sides = match.node("padded")["pad"].constant.toDimVector();
  std::vector<int64_t> padding = conv["padding"].constant.toIntVector();
  const Argument* upsampled = conv.find("upsampled");
  if (sides.size() > padding.size() ||
      std::ranges::any_of(sides, [](int64_t side) { return side < 0; }) ||
      (upsampled != nullptr && !is_empty(*upsampled))) {
    return false;
  }
  // The pairs of `pad` start from the last dimension.
  for (size_t i = 0; i < sides.size(); ++i) padding[padding.size() - 1 - (i ^ 1)] += sides[i];
  return match.replace_with(with(conv, {{"input", match["x"]}, {"padding", padding}}));
}

// A causal convolution is handed the last frames of the chunk before.
bool fold_earlier_frames(Match& match, const Context& /*context*/) {
  const Node& cat = match.node("joined");
  const auto& parts = cat["tensors"].values;
  const auto is_video = [&](ValueId id) { return match.program().values[id].rank() == 5; };
  return parts.size() == 2 && std::ranges::all_of(parts, is_video) &&
         (cat["dim"].is(2) || cat["dim"].is(-3)) &&
         match.replace_with(with(match.root(), {{"earlier", Argument::of_value(parts[0])},
                                                {"input", Argument::of_value(parts[1])}}));
}

// To 2n - 1, pixel i reads floor(i * n / (2n - 1)), which is i / 2. PyTorch computes that in
// float32, whose error stays below the margin of 1 / (2n - 1) up to about n = 2000.
bool doubles(int64_t from, int64_t to) {
  constexpr int64_t kLargestOddSide = 1024;
  return to == 2 * from || (to == 2 * from - 1 && from <= kLargestOddSide);
}

// Any other factor gives other pixels, even where it rounds to the same size.
bool is_two_or_no_factor(const c10::IValue& argument) {
  if (argument.isList()) return std::ranges::all_of(argument.toListRef(), is_two_or_no_factor);
  return !argument.isDouble() || argument.toDouble() == 2;
}

bool fold_upsample(Match& match, const Context& /*context*/) {
  const auto& small = match.sizes(match["x"]);
  const auto& large = match.sizes(match["large"]);
  const bool is_exact = match.node("large").op.operator_name().name.ends_with("exact2d");
  if (is_exact && (large[2] != 2 * small[2] || large[3] != 2 * small[3])) return false;
  return is_empty(match.root()["upsampled"]) && doubles(small[2], large[2]) &&
         doubles(small[3], large[3]) &&
         std::ranges::all_of(match.node("large").arguments, is_two_or_no_factor,
                             &Argument::constant) &&
         match.replace_with(with(match.root(), {{"input", match["x"]},
                                                {"upsampled", std::vector{large[2], large[3]}}}));
}

bool fold_norm(Match& match, const Context& /*context*/) {
  const Node& norm = match.node("norm");
  Metadata map = match.program()[match["norm"]];
  map.strides = {2 * map.sizes[1], map.sizes[1], 1};
  map.sizes = {map.sizes[0], 2, map.sizes[1]};
  const bool is_narrow = std::exchange(map.dtype, at::kFloat) != at::kFloat;
  Node statistics = make_node("polytrace::group_norm_affine", {});
  std::copy_n(norm.arguments.begin(), statistics.index_of("dtype"), statistics.arguments.begin());
  if (is_narrow) statistics = with(statistics, {{"dtype", at::kFloat}});
  return match.replace_with(with(
      match.root(),
      {{"input", norm["input"]}, {"affine", match.add(statistics, map)}, {"silu", norm["silu"]}}));
}

bool fold_biases(Match& match, const Context& /*context*/) {
  const Node& conv = match.node("conv");
  if (conv["bias"].is_none() && conv["sample_bias"].is_none()) return false;
  const Argument product =
      match.add(with(conv, {{"bias", Argument{}}, {"sample_bias", Argument{}}}),
                match.program()[match["conv"]]);
  return match.replace_with(
      with(match.root(),
           {{"input", product}, {"bias", conv["bias"]}, {"sample_bias", conv["sample_bias"]}}));
}

bool fuse_addition(Match& match, const Context& /*context*/) {
  const Node& layer = match.node("layer");
  const auto& sum = match.sizes(match["layer"]);
  const auto& addend = match.sizes(match["addend"]);
  const auto put_in = [&](std::string_view name) {
    return layer.find(name) != nullptr && layer[name].is_none() &&
           match.replace_with(with(layer, {{name, match["addend"]}}));
  };
  const bool is_per_sample = sum.size() == 4 && (addend == c10::DimVector{sum[0], sum[1], 1, 1} ||
                                                 addend == c10::DimVector{1, sum[1], 1, 1});
  // A vector is added along the last dimension, which is a linear layer's channels.
  const bool is_bias = layer.find("stride") == nullptr && addend == c10::DimVector{sum.back()};
  if (match.program()[match["addend"]].dtype != match.program()[match["layer"]].dtype) return false;
  return (addend == sum && put_in("residual")) || (is_per_sample && put_in("sample_bias")) ||
         (is_bias && put_in("bias"));
}

// The sum stays, since the next residual is that.
bool fuse_add_layer_norm(Match& match, const Context& /*context*/) {
  const Node& norm = match.root();
  return match.sizes(match["a"]) == match.sizes(match["b"]) &&
         match.program()[match["a"]].dtype == match.program()[match["b"]].dtype &&
         match.replace_with(make_node("polytrace::add_layer_norm", {{"input", match["a"]},
                                                                    {"residual", match["b"]},
                                                                    {"weight", norm["weight"]},
                                                                    {"shift", norm["shift"]},
                                                                    {"eps", norm["eps"]}}),
                            {match["sum"], norm.results[0]});
}

bool fuse_geglu(Match& match, const Context& /*context*/) {
  const decltype(Argument::values) halves{match["value"].value(), match["gate"].value()};
  const auto& half = match.sizes(match["gate"]);
  return match.node("activated")["approximate"].constant.toStringRef() == "none" &&
         match.node("gate").results[0].values == halves && match.sizes(match["value"]) == half &&
         match.sizes(match["x"]).back() == 2 * half.back() &&
         match.replace_with(make_node("polytrace::geglu", {{"input", match["x"]}}));
}

Pattern sum_of(Pattern a, Pattern b) {
  return op("add.Tensor", {{"self", std::move(a)}, {"other", std::move(b)}, {"alpha", 1}});
}

// A convolution that has not taken in a norm yet, since that comes before all else.
Pattern convolution_of(Pattern input) {
  return op("polytrace::conv2d", {{"input", std::move(input)}, {"affine", kNone}});
}

Pattern video_convolution_of(Pattern input) {
  return op("polytrace::conv3d", {{"input", std::move(input)}, {"earlier", kNone}});
}

Pattern padded() { return op("constant_pad_nd", {{"self", "x"}, {"value", 0}}).as("padded"); }

Pattern unbiased_norm_of(Pattern input) {
  return op("polytrace::group_norm",
            {{"input", std::move(input)}, {"bias", kNone}, {"sample_bias", kNone}});
}

Pattern half() { return op("chunk split.Tensor split_with_sizes", {{"self", "x"}}); }

}  // namespace

Rewrites fusing() {
  return {
      {"fuse_norm_silu",
       op("silu", {{"self", op("polytrace::group_norm", {{"silu", 0}}).as("norm")}}),
       fuse_norm_silu},
      {"fold_padding", convolution_of(padded()), fold_padding},
      {"fold_padding", video_convolution_of(padded()), fold_padding},
      {"fold_earlier_frames", video_convolution_of(op("cat").as("joined")), fold_earlier_frames},
      {"fold_upsample",
       convolution_of(op(kNearestUpsamplings, {{"self", "x"}, {"input", "x"}}).as("large")),
       fold_upsample},
      {"fold_norm", convolution_of(unbiased_norm_of("x").as("norm")), fold_norm},
      {"fold_biases", unbiased_norm_of(op("polytrace::conv2d", {{"residual", kNone}}).as("conv")),
       fold_biases},
      {"fuse_additions",
       sum_of(
           op("polytrace::conv2d polytrace::conv3d polytrace::linear polytrace::all_gather_and_add")
               .as("layer"),
           "addend"),
       fuse_addition},
      {"fuse_add_layer_norm", op("polytrace::layer_norm", {{"input", sum_of("a", "b").as("sum")}}),
       fuse_add_layer_norm},
      {"fuse_geglu",
       op("mul.Tensor multiply.Tensor",
          {{"self", half().as("value")},
           {"other", op("gelu", {{"self", half().as("gate")}}).as("activated")}}),
       fuse_geglu},
  };
}

}  // namespace polytrace::passes
