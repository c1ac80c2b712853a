// Operations that cut a tensor along one dimension.
#include <limits>
#include <numeric>

#include "trace/rules/families.h"

namespace polytrace::trace::rules {
namespace {

// One result for each length, which takes the place of the size at `dim`.
Shapes pieces(const Call& call, const std::vector<Expr>& lengths) {
  const Shape& input = call.shape(0);
  const size_t dim = call.dim("dim", input.size());
  Shapes results(lengths.size(), input);
  for (size_t index = 0; index < lengths.size(); ++index) results[index].at(dim) = lengths[index];
  return results;
}

const Expr& whole_length(const Call& call) {
  return call.shape(0).at(call.dim("dim", call.shape(0).size()));
}

// `min(a, b)` and `max(a, 0)`. A slice of a table of constant length is guarded to lie inside it
// instead: sizes that overrun a table rarely work, and the clamp would spread to every later size.
struct Clamps {
  const Call& call;
  bool of_table;

  Expr at_most(const Expr& value, const Expr& limit) const {
    const bool guarded = of_table && call.peek(value) <= call.peek(limit);
    return guarded && call.decide(le(value, limit)) ? value : call.smaller(value, limit);
  }

  Expr non_negative(const Expr& value) const {
    const bool guarded = of_table && call.peek(value) >= 0;
    return guarded && call.decide(le(0, value)) ? value : call.larger(value, 0);
  }
};

// The number of elements in `[start:end]`.
Expr span_length(const Call& call, const Expr& length, const Expr& start, const Expr& end) {
  const Clamps clamps{call, length.as_int().has_value()};
  // Python passes the largest int for an open end.
  const bool is_open = end == length || end == std::numeric_limits<int64_t>::max();
  const bool from_back = call.decide(lt(start, 0));
  if (is_open && from_back) return clamps.at_most(-start, length);
  if (is_open && start == 0) return length;
  const Expr stop = is_open                   ? length
                    : call.decide(lt(end, 0)) ? end + length
                                              : clamps.at_most(end, length);
  return clamps.non_negative(from_back ? clamps.at_most(stop - (start + length), stop)
                                       : stop - start);
}

Shapes slice(const Call& call) {
  const Expr& length = whole_length(call);
  const Expr span = span_length(call, length, call.has("start") ? call.number("start") : 0,
                                call.has("end") ? call.number("end") : length);
  return pieces(call, {floor_div(span + call.number("step") - 1, call.number("step"))});
}

Shapes narrow(const Call& call) { return pieces(call, {call.number("length")}); }

Shapes select(const Call& call) {
  const Shape& input = call.shape(0);
  const size_t dim = call.dim("dim", input.size());
  Shape result = input;
  result.erase(result.begin() + dim);
  return {result};
}

Shapes unbind(const Call& call) { return Shapes(call.pin(whole_length(call)), select(call)[0]); }

// Pieces of `piece` elements and a last one that may be shorter. Guards how many there are.
Shapes cut_evenly(const Call& call, const Expr& piece) {
  const Expr& length = whole_length(call);
  const int64_t full = call.peek(length) == 0 ? 0 : (call.peek(length) - 1) / call.peek(piece);
  if (full > 0) call.require(lt(full * piece, length));
  call.require(le(length, (full + 1) * piece));
  std::vector<Expr> lengths(full, piece);
  lengths.push_back(length - full * piece);
  return pieces(call, lengths);
}

Shapes split(const Call& call) { return cut_evenly(call, call.number("split_size")); }

Shapes chunk(const Call& call) {
  const Expr& length = whole_length(call);
  const int64_t chunks = call.pin(call.number("chunks"));
  if (call.decide(le(length, 0))) return pieces(call, std::vector<Expr>(chunks, 0));
  return cut_evenly(call, ceil_div(length, chunks));
}

Shapes split_with_sizes(const Call& call) {
  const auto lengths = call.numbers(1);
  call.require_equal(whole_length(call), std::accumulate(lengths.begin(), lengths.end(), Expr(0)));
  return pieces(call, to_shape(lengths));
}

Shapes split_into_sections(const Call& call) {
  const int64_t sections = call.pin(call.number("sections"));
  std::vector<Expr> lengths(sections);
  for (int64_t index = 0; index < sections; ++index) {
    lengths[index] = ceil_div(whole_length(call) - index, sections);
  }
  return pieces(call, lengths);
}

Shapes split_at_indices(const Call& call) {
  const Expr& length = whole_length(call);
  std::vector<Expr> lengths;
  Expr start = 0;
  for (const Expr& end : call.numbers("indices")) {
    lengths.push_back(span_length(call, length, start, end));
    start = end;
  }
  lengths.push_back(span_length(call, length, start, length));
  return pieces(call, lengths);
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

}  // namespace polytrace::trace::rules
