// Operations that regroup or reorder dimensions.
#include <algorithm>
#include <map>

#include "trace/rules/families.h"

namespace polytrace::trace::rules {
namespace {

// Guards that `sizes` hold as many elements as `input`, and works out the one given as -1.
Shape regroup(const Call& call, Shape input, Shape sizes) {
  Expr* unknown = nullptr;
  Shape known;
  for (Expr& size : sizes) {
    // Cancelling first keeps the products small.
    const auto same = std::ranges::find(input, size);
    if (same != input.end() && call.peek(size) != 0) {
      input.erase(same);
    } else if (call.decide(lt(size, 0))) {
      unknown = &size;
    } else {
      known.push_back(size);
    }
  }
  const Expr elements = product(input);
  const Expr given = product(known);
  if (unknown == nullptr) {
    call.require_equal(elements, given);
  } else {
    call.require(eq(mod(elements, given), 0));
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

Shapes reshape(const Call& call) {
  return {regroup(call, call.shape(0), to_shape(call.numbers(1)))};
}

Shapes reshape_as(const Call& call) { return {regroup(call, call.shape(0), call.shape(1))}; }

Shapes ravel(const Call& call) { return {{product(call.shape(0))}}; }

Shapes flatten(const Call& call) {
  const Shape& input = call.shape(0);
  if (input.empty()) return ravel(call);
  const size_t first = call.dim("start_dim", input.size());
  const size_t last = call.dim("end_dim", input.size());
  return {splice(input, first, last, {product(std::span(input).subspan(first, last + 1 - first))})};
}

Shapes unflatten(const Call& call) {
  const Shape& input = call.shape(0);
  const size_t dim = call.dim("dim", input.size());
  return {splice(input, dim, dim, regroup(call, {input.at(dim)}, to_shape(call.numbers("sizes"))))};
}

Shapes squeeze(const Call& call) {
  const Shape& input = call.shape(0);
  std::vector<bool> chosen(input.size() + 1, !call.has("dim"));
  for (const Expr& dim : call.numbers("dim")) chosen[call.dim(dim, input.size())] = true;
  Shape result;
  for (size_t dim = 0; dim < input.size(); ++dim) {
    if (!chosen[dim] || call.decide(ne(input[dim], 1))) result.push_back(input[dim]);
  }
  return {result};
}

Shapes unsqueeze(const Call& call) {
  Shape result = call.shape(0);
  result.insert(result.begin() + call.dim("dim", result.size() + 1), 1);
  return {result};
}

Shapes permute(const Call& call) {
  const Shape& input = call.shape(0);
  Shape result;
  for (const Expr& dim : call.numbers("dims"))
    result.push_back(input.at(call.dim(dim, input.size())));
  return {result};
}

Shapes swap_dims(const Call& call, const Expr& first, const Expr& second) {
  Shape result = call.shape(0);
  const size_t rank = result.size();
  if (rank > 1) std::swap(result[call.dim(first, rank)], result[call.dim(second, rank)]);
  return {result};
}

Shapes transpose(const Call& call) { return swap_dims(call, call.number(1), call.number(2)); }
Shapes transpose_matrices(const Call& call) { return swap_dims(call, -2, -1); }
Shapes reverse_dims(const Call& call) {
  return {Shape(call.shape(0).rbegin(), call.shape(0).rend())};
}

Shapes movedim(const Call& call) {
  const Shape& input = call.shape(0);
  if (input.empty()) return {input};
  const auto sources = call.numbers("source");
  std::map<size_t, Expr> moved;
  std::vector<bool> stays(input.size(), true);
  for (size_t index = 0; index < sources.size(); ++index) {
    const size_t source = call.dim(sources[index], input.size());
    stays[source] = false;
    moved[call.dim(call.numbers("destination")[index], input.size())] = input[source];
  }
  Shape result;
  for (size_t dim = 0; dim < input.size(); ++dim) {
    if (stays[dim]) result.push_back(input[dim]);
  }
  for (const auto& [dim, size] : moved) result.insert(result.begin() + dim, size);
  return {result};
}

Shapes expand(const Call& call) {
  const Shape& input = call.shape(0);
  Shape result = to_shape(call.numbers("size"));
  for (size_t count = 1; count <= input.size(); ++count) {
    Expr& size = result.at(result.size() - count);
    if (size != from_end(input, count) && call.decide(lt(size, 0))) size = from_end(input, count);
  }
  call.require_expands(input, result);
  return {result};
}

Shapes expand_as(const Call& call) {
  call.require_expands(call.shape(0), call.shape(1));
  return {call.shape(1)};
}

Shapes unfold(const Call& call) {
  Shape result = call.shape(0);
  const Expr& window = call.number("size");
  if (!result.empty()) {
    Expr& length = result[call.dim("dimension", result.size())];
    length = floor_div(length - window, call.number("step")) + 1;
  }
  result.push_back(window);
  return {result};
}

Shapes view_as_real(const Call& call) {
  Shape result = call.shape(0);
  result.emplace_back(2);
  return {result};
}

Shapes view_as_complex(const Call& call) {
  call.require_equal(from_end(call.shape(0), 1), 2);
  return {without_last(call.shape(0), 1)};
}

Shapes view_dtype(const Call& call) {
  Shape result = call.shape(0);
  if (result.empty()) return {result};
  const Expr bytes = result.back() * call.element_bytes(0);
  call.require(eq(mod(bytes, call.element_bytes("dtype")), 0));
  result.back() = floor_div(bytes, call.element_bytes("dtype"));
  return {result};
}

Shapes as_strided(const Call& call) { return {to_shape(call.numbers("size"))}; }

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
      {view_as_real, "view_as_real", Strides::Matter},
      {view_as_complex, "view_as_complex", Strides::Matter},
      {view_dtype, "view.dtype", Strides::Matter},
      {as_strided, "as_strided", Strides::Matter},
  };
}

}  // namespace polytrace::trace::rules
