// What RMSNorm, rotary embeddings, attention and linear layers take over from their neighbours.
#include "ops/element_of.h"
#include "passes/rewrite.h"

namespace polytrace::passes {
namespace {

int64_t wrapped(const Argument& dim, int64_t rank) { return (dim.constant.toInt() + rank) % rank; }

bool fold_narrowing(Match& match, const Context& /*context*/) {
  const Program& program = match.program();
  return is_cast(program, match.root()) && program[match["wide"]].dtype == at::kFloat &&
         match.replace_with(
             with(match.node("wide"), {{"dtype", program[match.root().results[0]].dtype}}));
}

bool fuse_norm_weight(Match& match, const Context& /*context*/) {
  const Value& result = match.program()[match.root().results[0]];
  const Node& norm = match.node("norm");
  return match.sizes(match["weight"]) == c10::DimVector{match.sizes(match["norm"]).back()} &&
         match.program()[match["norm"]].dtype == result.dtype &&
         match.replace_with(with(norm, {{"weight", match["weight"]}}));
}

// A wider result loses the rounding in between, which is fair only if the input was as narrow.
bool extend_normalize(Match& match, Fields fields) {
  const Program& program = match.program();
  const Node& norm = match.node("norm");
  const Value& input = program[norm["input"]];
  const Value& result = program[match.root().results[0]];
  const c10::ScalarType between = program[match["norm"]].dtype;
  return result.sizes == input.sizes && (between == result.dtype || between == input.dtype) &&
         match.replace_with(with(with(norm, fields), {{"dtype", type_unless_like(result, input)}}));
}

bool scale_normalize(Match& match, const Context& /*context*/) {
  const Node& norm = match.node("norm");
  const Node& product = match.root();
  const Argument& other =
      product[product["self"].value() == match["norm"].value() ? "other" : "self"];
  if (const auto factor = other.number())
    return norm["length"].is(1) && extend_normalize(match, {{"length", *factor}});
  const Value& input = match.program()[norm["input"]];
  if (other.value() == kNoValue || other.value() == match["norm"].value() || input.rank() == 0)
    return false;
  const Value& weight = match.program()[other];
  const int64_t dim = wrapped(norm["dim"], input.rank());
  const int64_t along = dim + weight.rank() - input.rank();
  return along >= 0 && weight.sizes[along] == input.sizes[dim] &&
         weight.element_count() == input.sizes[dim] && extend_normalize(match, {{"weight", other}});
}

bool skip_zero_bias(Match& match, const Context& /*context*/) {
  return extend_normalize(match, {});
}

bool activate_normalize(Match& match, const Context& /*context*/) {
  return extend_normalize(match, {{"silu", true}});
}

// The `cat` that made a list's only tensor, if its parts are few and have its type and rank.
const Node* cat_behind(const Match& match, const Argument& tensor) {
  constexpr size_t kMostParts = 4;
  static const Pattern kCat = op("cat");
  const Node* cat = match.editor().producer(tensor);
  if (cat == nullptr || !kCat.admits(*cat) || match.editor().users(tensor.value()).size() != 1)
    return nullptr;
  const Value& whole = match.program()[tensor];
  const bool fits = all_values({&(*cat)["tensors"], 1}, [&](ValueId id) {
    const Value& part = match.program().values[id];
    return part.dtype == whole.dtype && part.rank() == whole.rank();
  });
  return fits && (*cat)["tensors"].values.size() <= kMostParts ? cat : nullptr;
}

bool fold_cat_into_rotary(Match& match, const Context& /*context*/) {
  const auto& parts = match.root()["parts"].values;
  const Node* cat = parts.size() == 1 ? cat_behind(match, Argument::of_value(parts[0])) : nullptr;
  if (cat == nullptr) return false;
  const int64_t rank = match.program().values[parts[0]].rank();
  const int64_t dim = wrapped((*cat)["dim"], rank);
  match.absorb(*cat);
  return dim < rank - 1 &&
         match.replace_with(with(match.root(), {{"parts", (*cat)["tensors"]}, {"dim", dim}}));
}

// Which of its argument's four dimensions each of a view's is.
std::vector<int64_t> order_of(const Node* view) {
  std::vector<int64_t> order{0, 1, 2, 3};
  if (view == nullptr) return order;
  if (const Argument* dims = view->find("dims")) {
    std::ranges::transform(dims->constant.toDimVector(), order.begin(),
                           [](int64_t dim) { return (dim + 4) % 4; });
  } else {
    std::swap(order[wrapped((*view)["dim0"], 4)], order[wrapped((*view)["dim1"], 4)]);
  }
  return order;
}

// Joint attention: the tokens of a prompt and of an image stay where they are.
bool fold_cat_into_attention(Match& match, const Context& /*context*/) {
  static const Pattern kReordering = op("permute transpose.int");
  for (const char* name : {"queries", "keys", "values"}) {
    if (match.root()[name].values.size() != 1) continue;
    const Argument whole = Argument::of_value(match.root()[name].values[0]);
    const Node* view = match.editor().producer(whole);
    if (view == nullptr || match.editor().users(whole.value()).size() != 1) continue;
    if (!kReordering.admits(*view)) view = nullptr;
    const Node* cat = cat_behind(match, view != nullptr ? view->arguments[0] : whole);
    const std::vector<int64_t> order = order_of(view);
    if (cat == nullptr || wrapped((*cat)["dim"], 4) != order[2]) continue;

    match.absorb(*cat);
    Argument parts = (*cat)["tensors"];
    if (view != nullptr) {
      match.absorb(*view);
      for (ValueId& part : parts.values) {
        const Metadata source = match.program().values[part];
        Metadata reordered = source;
        for (size_t dim = 0; dim < order.size(); ++dim) {
          reordered.sizes[dim] = source.sizes[order[dim]];
          reordered.strides[dim] = source.strides[order[dim]];
        }
        part = match.add(with(*view, {{"self", Argument::of_value(part)}}), reordered).value();
      }
    }
    return match.replace_with(with(match.root(), {{name, parts}}));
  }
  return false;
}

// Walks back from a weight through the steps that made it of something smaller.
class Origin {
 public:
  Origin(Match& match, Argument weight) : tensor(std::move(weight)), match_(match) {}

  bool skip(const Pattern& step) {
    const Node* node = match_.editor().producer(tensor);
    if (node == nullptr || !step.admits(*node)) return false;
    match_.absorb(*node);
    tensor = node->arguments[0];
    return true;
  }

  // Only one that loses nothing, or no more than the layer's own result in bfloat16 will.
  bool skip_cast() {
    static const Pattern kDetach = op("detach");
    static const Pattern kCast = op(kCasts);
    skip(kDetach);
    const Program& program = match_.program();
    const Node* cast = match_.editor().producer(tensor);
    if (cast == nullptr || !is_cast(program, *cast)) return false;
    const c10::ScalarType from = program[cast->arguments[0]].dtype;
    const c10::ScalarType to = value().dtype;
    const bool is_wide_enough =
        to == at::kFloat || (to == at::kBFloat16 && program[match_.root().results[0]].dtype == to);
    return ops::is_computed(to) &&
           (c10::elementSize(from) == 1 || (ops::is_computed(from) && is_wide_enough)) &&
           skip(kCast);
  }

  const Value& value() const { return match_.program()[tensor]; }

  Argument tensor;

 private:
  Match& match_;
};

bool fold_weight_cast(Match& match, const Context& /*context*/) {
  Origin weight(match, match.root()["weight"]);
  return weight.skip_cast() && c10::elementSize(weight.value().dtype) <= 2 &&
         match.replace_with(with(match.root(), {{"weight", weight.tensor}}));
}

// Codes of 8 bits with a scale for each row, or for each block of one.
bool fold_weight_scales(Match& match, const Context& /*context*/) {
  static const Pattern kReshape = op("reshape view");
  static const Pattern kProduct = op("mul.Tensor");
  Origin weight(match, match.root()["weight"]);
  const int64_t depth = weight.value().sizes[1];
  weight.skip_cast();
  weight.skip(kReshape);
  const Node* product = match.editor().producer(weight.tensor);
  const Value& blocks = weight.value();
  if (product == nullptr || !kProduct.admits(*product) || blocks.rank() != 2 ||
      depth % blocks.sizes[1] != 0 || product->arguments[0].value() == kNoValue ||
      product->arguments[1].value() == kNoValue) {
    return false;
  }
  match.absorb(*product);
  const size_t first = match.sizes(product->arguments[0]) == blocks.sizes ? 0 : 1;
  const Argument& scales = product->arguments[1 - first];
  Origin codes(match, product->arguments[first]);
  codes.skip_cast();
  return c10::elementSize(codes.value().dtype) == 1 && codes.value().sizes == blocks.sizes &&
         match.program()[scales].dtype == blocks.dtype &&
         match.sizes(scales) == c10::DimVector{blocks.sizes[0], 1} &&
         match.replace_with(with(match.root(), {{"weight", codes.tensor}, {"scales", scales}}));
}

}  // namespace

Rewrites fusing_transformers() {
  const Pattern layer = op("polytrace::linear", {{"scales", kNone}});
  const Pattern linear_norm = op("polytrace::normalize", {{"silu", 0}}).as("norm");
  const Pattern bare_norm = op("polytrace::normalize", {{"weight", kNone}, {"silu", 0}}).as("norm");
  return {
      {"widen_in_packer", layer, fold_weight_scales},
      {"widen_in_packer", layer, fold_weight_cast},
      {"fold_narrowing",
       op(kCasts,
          {{"self", op("polytrace::normalize polytrace::rms_norm polytrace::rotary").as("wide")}}),
       fold_narrowing},
      {"fuse_norm_weight",
       op("mul.Tensor", {{"self", op("polytrace::rms_norm", {{"weight", kNone}}).as("norm")},
                         {"other", "weight"}}),
       fuse_norm_weight},
      {"extend_normalize", op("mul.Tensor mul.Scalar", {{"self", bare_norm}}), scale_normalize},
      {"extend_normalize",
       op("add.Tensor add.Scalar", {{"self", linear_norm}, {"other", 0}, {"alpha", 1}}),
       skip_zero_bias},
      {"extend_normalize", op("silu", {{"self", linear_norm}}), activate_normalize},
      {"fold_cat", op("polytrace::rotary"), fold_cat_into_rotary},
      {"fold_cat", op("polytrace::attention"), fold_cat_into_attention},
  };
}

}  // namespace polytrace::passes
