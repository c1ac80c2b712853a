// Operations that join, repeat or line up tensors.
#include <algorithm>

#include "rules/families.h"

namespace polytrace::rules {
namespace {

Shapes cat(const Query& query) {
  const auto parts = query.shapes("tensors");
  size_t rank = 1;
  for (const Shape* part : parts) rank = std::max(rank, part->size());
  const size_t joined = rank == 1 ? 0 : query.dim("dim", rank);
  Shape result;
  for (const Shape* part : parts) {
    if (part->size() < rank) {
      // An empty vector may stand among tensors of any rank.
      query.require_equal(part->at(0), 0);
    } else if (result.empty()) {
      result = *part;
    } else {
      for (size_t dim = 0; dim < rank; ++dim) {
        result[dim] = dim == joined ? result[dim] + (*part)[dim]
                                    : query.require_equal(result[dim], (*part)[dim]);
      }
    }
  }
  return {result};
}

Shapes stack(const Query& query) {
  const auto parts = query.shapes("tensors");
  Shape result = *parts.at(0);
  for (const Shape* part : parts) {
    for (size_t dim = 0; dim < result.size(); ++dim)
      result[dim] = query.require_equal(result[dim], part->at(dim));
  }
  result.insert(result.begin() + query.dim("dim", result.size() + 1), std::ssize(parts));
  return {result};
}

Shapes repeat(const Query& query) {
  const auto counts = query.numbers(1);
  Shape result = query.shape(0);
  if (counts.size() > result.size())
    result.insert(result.begin(), counts.size() - result.size(), 1);
  std::transform(counts.rbegin(), counts.rend(), result.rbegin(), result.rbegin(),
                 std::multiplies());
  return {result};
}

Shapes repeat_interleave(const Query& query) {
  Shape result = query.shape(0);
  if (!query.has("dim")) return {{product(result) * query.number("repeats")}};
  Expr& length = result.at(query.dim("dim", result.size()));
  length = length * query.number("repeats");
  return {result};
}

Shapes all_gather(const Query& query) {
  Shape result = query.shape(0);
  Expr& length = result.at(query.dim("dim", result.size()));
  length = length * query.number("ranks");
  return {result};
}

Shapes no_results(const Query& /*query*/) { return {}; }

Shapes meshgrid(const Query& query) {
  Shape grid;
  for (const Shape* axis : query.shapes("tensors")) grid.push_back(product(*axis));
  if (grid.size() > 1 && query.has("indexing") && query.text("indexing") == "xy")
    std::swap(grid[0], grid[1]);
  return Shapes(grid.size(), grid);
}

Shapes broadcast_tensors(const Query& query) {
  const auto parts = query.shapes("tensors");
  Shape result;
  for (const Shape* part : parts) result = query.broadcast(result, *part);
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
      {no_results, "polytrace::compare_ranks"},
      {meshgrid, "meshgrid meshgrid.indexing"},
      {broadcast_tensors, "broadcast_tensors"},
      {like_first, "roll flip"},
  };
}

}  // namespace polytrace::rules
