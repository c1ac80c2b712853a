// Operations that read or write at positions held in a tensor.
#include "rules/families.h"

namespace polytrace::rules {
namespace {

// The indices broadcast together. They take the place of the dimensions that they index if those
// are adjacent, and otherwise come first.
Shapes index(const Query& query) {
  if (query.holds_mask("indices")) throw NotCovered("the size depends on a mask's values");
  const Shape& input = query.shape(0);
  const auto indices = query.shapes("indices");
  Shape result;
  Shape positions;
  std::optional<size_t> place;
  for (size_t dim = 0; dim < input.size(); ++dim) {
    if (dim >= indices.size() || indices[dim] == nullptr) {
      result.push_back(input[dim]);
      continue;
    }
    positions = query.broadcast(positions, *indices[dim]);
    place = !place || place == result.size() ? result.size() : 0;
  }
  result.insert(result.begin() + place.value_or(0), positions.begin(), positions.end());
  return {result};
}

Shapes index_select(const Query& query) {
  Shape result = query.shape(0);
  if (!result.empty()) result[query.dim("dim", result.size())] = product(query.shape("index"));
  return {result};
}

Shapes gather(const Query& query) { return {query.shape("index")}; }

Shapes embedding(const Query& query) {
  Shape result = query.shape("indices");
  result.push_back(query.shape("weight").at(1));
  return {result};
}

Shapes one_hot(const Query& query) {
  const Expr& classes = query.number("num_classes");
  if (query.decide(lt(classes, 0))) throw NotCovered("the size depends on the largest value");
  Shape result = query.shape(0);
  result.push_back(classes);
  return {result};
}

}  // namespace

Rules indexing_rules() {
  return {
      {index, "index.Tensor _unsafe_index.Tensor"},
      {index_select, "index_select"},
      {gather, "gather"},
      {embedding, "embedding"},
      {one_hot, "one_hot"},
      {like_first,
       "index_put index_put_ _index_put_impl_ index_add index_add_ index_copy index_copy_ "
       "index_fill.int_Scalar index_fill_.int_Scalar scatter.src scatter.value scatter_.src "
       "scatter_.value scatter_add scatter_add_ bucketize.Tensor"},
  };
}

}  // namespace polytrace::rules
