// Rewrites within ATen: one spelling for one operation, and no needless copy.
#include "passes/rewrite.h"

namespace polytrace::passes {
namespace {

constexpr std::string_view kMultiply = "mul.Tensor multiply.Tensor";

bool drop_copy(Match& match, const Context& /*context*/) {
  const Value& source = match.program()[match["x"]];
  const ValueId id = match.root().results[0].value();
  const Value& copy = match.program().values[id];
  // Attention chooses its kernel by the strides, and autocast keeps the casts of parameters.
  static const Pattern kAttention = op("scaled_dot_product_attention");
  const auto attends = [](const Node* user) { return kAttention.admits(*user); };
  if (source.requires_grad != copy.requires_grad ||
      (source.strides != copy.strides && std::ranges::any_of(match.editor().users(id), attends))) {
    return false;
  }
  return source.dtype == copy.dtype && source.is_dense() && source.dtype != at::kBool &&
         !c10::isComplexType(source.dtype) && match.forward(match["x"]);
}

// Only a backend's kernels are known to be as fast on the channels-last image that is left.
bool drop_contiguous(Match& match, const Context& context) {
  const Value& source = match.program()[match["x"]];
  return source.rank() == 4 && source.strides[1] == 1 && drop_copy(match, context);
}

bool spell_silu(Match& match, const Context& /*context*/) {
  return match.replace_with(make_node("silu", {{"self", match["x"]}}));
}

bool transposes_a_matrix(const Match& match) {
  const Node& view = match.node("transposed");
  const auto is_odd = [](const Argument& dim) { return dim.constant.toInt() % 2 != 0; };
  if (match.sizes(match["weight"]).size() != 2) return false;
  if (const Argument* dims = view.find("dims")) return dims->constant.toDimVector()[0] % 2 != 0;
  return view.find("dim0") == nullptr || is_odd(view["dim0"]) != is_odd(view["dim1"]);
}

bool spell_linear(Match& match, const Context& /*context*/) {
  const Node& product = match.root();
  const Argument bias = product.find("beta") != nullptr ? product["self"] : Argument{};
  return transposes_a_matrix(match) &&
         match.replace_with(make_node(
             "linear", {{"input", match["x"]}, {"weight", match["weight"]}, {"bias", bias}}));
}

bool spell_padding(Match& match, const Context& /*context*/) {
  const Node& pad = match.root();
  return pad["mode"].constant.toStringRef() == "constant" &&
         (pad["value"].is_none() || pad["value"].is(0)) &&
         match.replace_with(
             make_node("constant_pad_nd", {{"self", pad["self"]}, {"pad", pad["pad"]}}));
}

}  // namespace

Rewrites canonicalizing() {
  const Pattern transposed =
      op("t numpy_T mT transpose.int permute", {{"self", "weight"}}).as("transposed");
  return {
      {"drop_copies",
       op("mul.Tensor mul.Scalar div.Tensor div.Scalar", {{"self", "x"}, {"other", 1}}), drop_copy,
       Scope::Anywhere},
      {"drop_copies", op("contiguous", {{"self", "x"}}), drop_contiguous},
      {"spell_silu",
       op(kMultiply, {{"self", op("sigmoid special_expit", {{"self", "x"}})}, {"other", "x"}}),
       spell_silu},
      {"spell_linear",
       op("matmul mm", {{"self", "x"}, {"other", transposed}, {"mat2", transposed}}), spell_linear},
      {"spell_linear",
       op("addmm", {{"mat1", "x"}, {"mat2", transposed}, {"beta", 1}, {"alpha", 1}}), spell_linear},
      {"spell_padding", op("pad"), spell_padding},
  };
}

}  // namespace polytrace::passes
