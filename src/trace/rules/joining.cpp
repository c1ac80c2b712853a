// Operations that join, repeat or line up tensors.
#include <algorithm>

#include "trace/rules/families.h"

namespace polytrace::trace::rules {
namespace {

Shapes cat(const Call& call) {
  const auto parts = call.shapes("tensors");
  size_t rank = 1;
  for (const Shape* part : parts) rank = std::max(rank, part->size());
  const size_t joined = rank == 1 ? 0 : call.dim("dim", rank);
  Shape result;
  for (const Shape* part : parts) {
    if (part->size() < rank) {
      // An empty vector may stand among tensors of any rank.
      call.require_equal(part->at(0), 0);
    } else if (result.empty()) {
      result = *part;
    } else {
      for (size_t dim = 0; dim < rank; ++dim) {
        result[dim] = dim == joined ? result[dim] + (*part)[dim]
                                    : call.require_equal(result[dim], (*part)[dim]);
      }
    }
  }
  return {result};
}

Shapes stack(const Call& call) {
  const auto parts = call.shapes("tensors");
  Shape result = *parts.at(0);
  for (const Shape* part : parts) {
    for (size_t dim = 0; dim < result.size(); ++dim)
      result[dim] = call.require_equal(result[dim], part->at(dim));
  }
  result.insert(result.begin() + call.dim("dim", result.size() + 1), std::ssize(parts));
  return {result};
}

Shapes repeat(const Call& call) {
  const auto counts = call.numbers(1);
  Shape result = call.shape(0);
  if (counts.size() > result.size())
    result.insert(result.begin(), counts.size() - result.size(), 1);
  std::transform(counts.rbegin(), counts.rend(), result.rbegin(), result.rbegin(),
                 std::multiplies());
  return {result};
}

Shapes repeat_interleave(const Call& call) {
  Shape result = call.shape(0);
  if (!call.has("dim")) return {{product(result) * call.number("repeats")}};
  Expr& length = result.at(call.dim("dim", result.size()));
  length = length * call.number("repeats");
  return {result};
}

Shapes all_gather(const Call& call) {
  Shape result = call.shape(0);
  Expr& length = result.at(call.dim("dim", result.size()));
  length = length * call.number("ranks");
  return {result};
}

Shapes meshgrid(const Call& call) {
  Shape grid;
  for (const Shape* axis : call.shapes("tensors")) grid.push_back(product(*axis));
  if (grid.size() > 1 && call.has("indexing") && call.text("indexing") == "xy")
    std::swap(grid[0], grid[1]);
  return Shapes(grid.size(), grid);
}

Shapes broadcast_tensors(const Call& call) {
  const auto parts = call.shapes("tensors");
  Shape result;
  for (const Shape* part : parts) result = call.broadcast(result, *part);
  return Shapes(parts.size(), result);
}

}  // namespace

Rules joining_rules() {
  return {
      {cat, "cat concat concatenate"},
      {stack, "stack"},
      {repeat, "repeat tile"},
      {repeat_interleave, "repeat_interleave.self_int"},
      {all_gather, "polytrace::all_gather"},
      {meshgrid, "meshgrid meshgrid.indexing"},
      {broadcast_tensors, "broadcast_tensors"},
      {like_first, "roll flip"},
  };
}

}  // namespace polytrace::trace::rules
