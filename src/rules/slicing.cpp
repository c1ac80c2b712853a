// Operations that cut a tensor along one dimension.
#include <limits>
#include <numeric>

#include "rules/families.h"

namespace polytrace::rules {
namespace {

// One result for each length, which takes the place of the size at `dim`.
Shapes pieces(const Query& query, const std::vector<Expr>& lengths) {
  const Shape& input = query.shape(0);
  const size_t dim = query.dim("dim", input.size());
  Shapes results(lengths.size(), input);
  for (size_t index = 0; index < lengths.size(); ++index) results[index].at(dim) = lengths[index];
  return results;
}

const Expr& whole_length(const Query& query) {
  return query.shape(0).at(query.dim("dim", query.shape(0).size()));
}

// `min(a, b)` and `max(a, 0)`. A slice of a table of constant length is guarded to lie inside it
// instead: sizes that overrun a table rarely work, and the clamp would spread to every later size.
struct Clamps {
  const Query& query;
  bool of_table;

  Expr at_most(const Expr& value, const Expr& limit) const {
    const bool guarded = of_table && query.peek(value) <= query.peek(limit);
    return guarded && query.decide(le(value, limit)) ? value : query.smaller(value, limit);
  }

  Expr non_negative(const Expr& value) const {
    const bool guarded = of_table && query.peek(value) >= 0;
    return guarded && query.decide(le(0, value)) ? value : query.larger(value, 0);
  }
};

// The number of elements in `[start:end]`.
Expr span_length(const Query& query, const Expr& length, const Expr& start, const Expr& end) {
  const Clamps clamps{query, length.as_int().has_value()};
  // Python passes the largest int for an open end.
  const bool is_open = end == length || end == std::numeric_limits<int64_t>::max();
  const bool from_back = query.decide(lt(start, 0));
  if (is_open && from_back) return clamps.at_most(-start, length);
  if (is_open && start == 0) return length;
  const Expr stop = is_open                    ? length
                    : query.decide(lt(end, 0)) ? end + length
                                               : clamps.at_most(end, length);
  return clamps.non_negative(from_back ? clamps.at_most(stop - (start + length), stop)
                                       : stop - start);
}

Shapes slice(const Query& query) {
  const Expr& length = whole_length(query);
  const Expr span = span_length(query, length, query.has("start") ? query.number("start") : 0,
                                query.has("end") ? query.number("end") : length);
  return pieces(query, {floor_div(span + query.number("step") - 1, query.number("step"))});
}

Shapes narrow(const Query& query) { return pieces(query, {query.number("length")}); }

Shapes select(const Query& query) {
  const Shape& input = query.shape(0);
  const size_t dim = query.dim("dim", input.size());
  Shape result = input;
  result.erase(result.begin() + dim);
  return {result};
}

Shapes unbind(const Query& query) {
  return Shapes(query.pin(whole_length(query)), select(query)[0]);
}

// Pieces of `piece` elements and a last one that may be shorter. Guards how many there are.
Shapes cut_evenly(const Query& query, const Expr& piece) {
  const Expr& length = whole_length(query);
  const int64_t full = query.peek(length) == 0 ? 0 : (query.peek(length) - 1) / query.peek(piece);
  if (full > 0) query.require(lt(full * piece, length));
  query.require(le(length, (full + 1) * piece));
  std::vector<Expr> lengths(full, piece);
  lengths.push_back(length - full * piece);
  return pieces(query, lengths);
}

Shapes split(const Query& query) { return cut_evenly(query, query.number("split_size")); }

Shapes chunk(const Query& query) {
  const Expr& length = whole_length(query);
  const int64_t chunks = query.pin(query.number("chunks"));
  if (query.decide(le(length, 0))) return pieces(query, std::vector<Expr>(chunks, 0));
  return cut_evenly(query, ceil_div(length, chunks));
}

Shapes split_with_sizes(const Query& query) {
  const auto lengths = query.numbers(1);
  query.require_equal(whole_length(query),
                      std::accumulate(lengths.begin(), lengths.end(), Expr(0)));
  return pieces(query, to_shape(lengths));
}

Shapes split_into_sections(const Query& query) {
  const int64_t sections = query.pin(query.number("sections"));
  std::vector<Expr> lengths(sections);
  for (int64_t index = 0; index < sections; ++index) {
    lengths[index] = ceil_div(whole_length(query) - index, sections);
  }
  return pieces(query, lengths);
}

Shapes split_at_indices(const Query& query) {
  const Expr& length = whole_length(query);
  std::vector<Expr> lengths;
  Expr start = 0;
  for (const Expr& end : query.numbers("indices")) {
    lengths.push_back(span_length(query, length, start, end));
    start = end;
  }
  lengths.push_back(span_length(query, length, start, length));
  return pieces(query, lengths);
}

}  // namespace

Rules slicing_rules() {
  return {
      {slice, "slice.Tensor"},
      {narrow, "narrow narrow_copy"},
      {select, "select.int"},
      {unbind, "unbind.int"},
      {split, "split.Tensor unsafe_split.Tensor"},
      {chunk, "chunk unsafe_chunk"},
      {split_with_sizes, "split.sizes split_with_sizes unsafe_split_with_sizes"},
      {split_into_sections, "tensor_split.sections"},
      {split_at_indices, "tensor_split.indices"},
  };
}

}  // namespace polytrace::rules
