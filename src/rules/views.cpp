// Operations that regroup or reorder dimensions.
#include <algorithm>
#include <map>

#include "rules/families.h"

namespace polytrace::rules {
namespace {

// Guards that `sizes` hold as many elements as `input`, and works out the one given as -1.
Shape regroup(const Query& query, Shape input, Shape sizes) {
  Expr* unknown = nullptr;
  Shape known;
  for (Expr& size : sizes) {
    // Cancelling first keeps the products small.
    const auto same = std::ranges::find(input, size);
    if (same != input.end() && query.peek(size) != 0) {
      input.erase(same);
    } else if (query.decide(lt(size, 0))) {
      unknown = &size;
    } else {
      known.push_back(size);
    }
  }
  const Expr elements = product(input);
  const Expr given = product(known);
  if (unknown == nullptr) {
    query.require_equal(elements, given);
  } else {
    query.require(eq(mod(elements, given), 0));
    *unknown = floor_div(elements, given);
  }
  return sizes;
}

// `shape` with the dimensions from `first` to `last` replaced.
Shape splice(const Shape& shape, size_t first, size_t last, const Shape& middle) {
  Shape result = to_shape(std::span(shape).first(first));
  result.insert(result.end(), middle.begin(), middle.end());
  result.insert(result.end(), shape.begin() + last + 1, shape.end());
  return result;
}

Shapes reshape(const Query& query) {
  return {regroup(query, query.shape(0), to_shape(query.numbers(1)))};
}

Shapes reshape_as(const Query& query) { return {regroup(query, query.shape(0), query.shape(1))}; }

Shapes ravel(const Query& query) { return {{product(query.shape(0))}}; }

Shapes flatten(const Query& query) {
  const Shape& input = query.shape(0);
  if (input.empty()) return ravel(query);
  const size_t first = query.dim("start_dim", input.size());
  const size_t last = query.dim("end_dim", input.size());
  return {splice(input, first, last, {product(std::span(input).subspan(first, last + 1 - first))})};
}

Shapes unflatten(const Query& query) {
  const Shape& input = query.shape(0);
  const size_t dim = query.dim("dim", input.size());
  return {
      splice(input, dim, dim, regroup(query, {input.at(dim)}, to_shape(query.numbers("sizes"))))};
}

Shapes squeeze(const Query& query) {
  const Shape& input = query.shape(0);
  std::vector<bool> chosen(input.size() + 1, !query.has("dim"));
  for (const Expr& dim : query.numbers("dim")) chosen[query.dim(dim, input.size())] = true;
  Shape result;
  for (size_t dim = 0; dim < input.size(); ++dim) {
    if (!chosen[dim] || query.decide(ne(input[dim], 1))) result.push_back(input[dim]);
  }
  return {result};
}

Shapes unsqueeze(const Query& query) {
  Shape result = query.shape(0);
  result.insert(result.begin() + query.dim("dim", result.size() + 1), 1);
  return {result};
}

Shapes permute(const Query& query) {
  const Shape& input = query.shape(0);
  Shape result;
  for (const Expr& dim : query.numbers("dims"))
    result.push_back(input.at(query.dim(dim, input.size())));
  return {result};
}

Shapes swap_dims(const Query& query, const Expr& first, const Expr& second) {
  Shape result = query.shape(0);
  const size_t rank = result.size();
  if (rank > 1) std::swap(result[query.dim(first, rank)], result[query.dim(second, rank)]);
  return {result};
}

Shapes transpose(const Query& query) { return swap_dims(query, query.number(1), query.number(2)); }
Shapes transpose_matrices(const Query& query) { return swap_dims(query, -2, -1); }
Shapes reverse_dims(const Query& query) {
  return {Shape(query.shape(0).rbegin(), query.shape(0).rend())};
}

Shapes movedim(const Query& query) {
  const Shape& input = query.shape(0);
  if (input.empty()) return {input};
  const auto sources = query.numbers("source");
  std::map<size_t, Expr> moved;
  std::vector<bool> stays(input.size(), true);
  for (size_t index = 0; index < sources.size(); ++index) {
    const size_t source = query.dim(sources[index], input.size());
    stays[source] = false;
    moved[query.dim(query.numbers("destination")[index], input.size())] = input[source];
  }
  Shape result;
  for (size_t dim = 0; dim < input.size(); ++dim) {
    if (stays[dim]) result.push_back(input[dim]);
  }
  for (const auto& [dim, size] : moved) result.insert(result.begin() + dim, size);
  return {result};
}

Shapes expand(const Query& query) {
  const Shape& input = query.shape(0);
  Shape result = to_shape(query.numbers("size"));
  for (size_t count = 1; count <= input.size(); ++count) {
    Expr& size = result.at(result.size() - count);
    if (size != from_end(input, count) && query.decide(lt(size, 0))) size = from_end(input, count);
  }
  query.require_expands(input, result);
  return {result};
}

Shapes expand_as(const Query& query) {
  query.require_expands(query.shape(0), query.shape(1));
  return {query.shape(1)};
}

Shapes unfold(const Query& query) {
  Shape result = query.shape(0);
  const Expr& window = query.number("size");
  if (!result.empty()) {
    Expr& length = result[query.dim("dimension", result.size())];
    length = floor_div(length - window, query.number("step")) + 1;
  }
  result.push_back(window);
  return {result};
}

Shapes view_as_real(const Query& query) {
  Shape result = query.shape(0);
  result.emplace_back(2);
  return {result};
}

Shapes view_as_complex(const Query& query) {
  query.require_equal(from_end(query.shape(0), 1), 2);
  return {without_last(query.shape(0), 1)};
}

Shapes view_dtype(const Query& query) {
  Shape result = query.shape(0);
  if (result.empty()) return {result};
  const Expr bytes = result.back() * query.element_bytes(0);
  query.require(eq(mod(bytes, query.element_bytes("dtype")), 0));
  result.back() = floor_div(bytes, query.element_bytes("dtype"));
  return {result};
}

Shapes as_strided(const Query& query) { return {to_shape(query.numbers("size"))}; }

}  // namespace

Rules view_rules() {
  return {
      {like_first, "alias detach detach_ lift_fresh real imag conj _conj resolve_conj resolve_neg"},
      {reshape, "view reshape _unsafe_view"},
      {reshape_as, "view_as reshape_as"},
      {ravel, "ravel"},
      {flatten, "flatten.using_ints"},
      {unflatten, "unflatten.int"},
      {squeeze, "squeeze squeeze.dim squeeze.dims squeeze_ squeeze_.dim squeeze_.dims"},
      {unsqueeze, "unsqueeze unsqueeze_"},
      {permute, "permute"},
      {transpose, "transpose.int transpose_ swapaxes swapdims"},
      {transpose_matrices, "mT mH adjoint"},
      {reverse_dims, "t t_ numpy_T matrix_H"},
      {movedim, "movedim.int movedim.intlist moveaxis.int moveaxis.intlist"},
      {expand, "expand broadcast_to"},
      {expand_as, "expand_as"},
      {unfold, "unfold"},
      {view_as_real, "view_as_real"},
      {view_as_complex, "view_as_complex"},
      {view_dtype, "view.dtype"},
      {as_strided, "as_strided"},
  };
}

}  // namespace polytrace::rules
