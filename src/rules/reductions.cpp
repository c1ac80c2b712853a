// Reductions, scans and sorting.
#include "rules/families.h"

namespace polytrace::rules {
namespace {

Shapes reduce_dims(const Query& query, bool all) {
  const Shape& input = query.shape(0);
  std::vector<bool> reduced(input.size() + 1, all);
  for (const Expr& dim : query.numbers("dim")) reduced[query.dim(dim, input.size())] = true;
  const bool keepdim = query.flag("keepdim");
  Shape result;
  for (size_t dim = 0; dim < input.size(); ++dim) {
    if (!reduced[dim] || keepdim) result.push_back(reduced[dim] ? 1 : input[dim]);
  }
  return Shapes(query.result_count(), result);
}

// An empty list of dimensions stands for all of them.
Shapes reduce(const Query& query) { return reduce_dims(query, query.numbers("dim").empty()); }

// An empty list of dimensions stands for none.
Shapes reduce_listed(const Query& query) { return reduce_dims(query, !query.has("dim")); }

Shapes topk(const Query& query) {
  Shape result = query.shape(0);
  if (!result.empty()) result[query.dim("dim", result.size())] = query.number("k");
  return {result, result};
}

}  // namespace

Rules reduction_rules() {
  return {
      {reduce,
       "sum sum.dim_IntList nansum mean mean.dim prod prod.dim_int logsumexp var var.dim "
       "var.correction std std.dim std.correction var_mean var_mean.dim var_mean.correction "
       "std_mean std_mean.dim std_mean.correction norm.Scalar norm.ScalarOpt_dim "
       "norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype linalg_norm linalg_vector_norm "
       "frobenius_norm.dim amax amin aminmax max max.dim min min.dim median median.dim argmax "
       "argmin any any.dim all all.dim count_nonzero count_nonzero.dim_IntList"},
      {reduce_listed, "any.dims all.dims"},
      {topk, "topk"},
      {like_first, "cumsum cumsum_ cumprod cummax cummin sort sort.stable argsort argsort.stable"},
  };
}

}  // namespace polytrace::rules
