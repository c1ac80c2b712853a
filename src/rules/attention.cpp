// Scaled dot-product attention.
#include "rules/families.h"

namespace polytrace::rules {
namespace {

Shapes attention(const Query& query) {
  const Shape& queries = query.shape("query");
  Shape key = query.shape("key");
  Shape value = query.shape("value");
  query.require_equal(from_end(queries, 1), from_end(key, 1));
  const Expr source_length = query.require_equal(from_end(key, 2), from_end(value, 2));
  if (query.flag("enable_gqa")) {
    for (Shape* grouped : {&key, &value}) {
      Expr& heads = grouped->at(grouped->size() - 3);
      query.require(eq(mod(from_end(queries, 3), heads), 0));
      heads = from_end(queries, 3);
    }
  }
  Shape scores = query.broadcast(without_last(queries, 2), without_last(key, 2));
  Shape result = query.broadcast(scores, without_last(value, 2));
  if (query.has("attn_mask")) {
    scores.insert(scores.end(), {from_end(queries, 2), source_length});
    query.require_expands(query.shape("attn_mask"), scores);
  }
  result.insert(result.end(), {from_end(queries, 2), from_end(value, 1)});
  return {result};
}

}  // namespace

Rules attention_rules() {
  return {
      {attention, "scaled_dot_product_attention"},
  };
}

}  // namespace polytrace::rules
