// Scaled dot-product attention.
#include "trace/rules/families.h"

namespace polytrace::trace::rules {
namespace {

Shapes attention(const Call& call) {
  const Shape& query = call.shape("query");
  Shape key = call.shape("key");
  Shape value = call.shape("value");
  call.require_equal(from_end(query, 1), from_end(key, 1));
  const Expr source_length = call.require_equal(from_end(key, 2), from_end(value, 2));
  if (call.flag("enable_gqa")) {
    for (Shape* grouped : {&key, &value}) {
      Expr& heads = grouped->at(grouped->size() - 3);
      call.require(eq(mod(from_end(query, 3), heads), 0));
      heads = from_end(query, 3);
    }
  }
  Shape scores = call.broadcast(without_last(query, 2), without_last(key, 2));
  Shape result = call.broadcast(scores, without_last(value, 2));
  if (call.has("attn_mask")) {
    scores.insert(scores.end(), {from_end(query, 2), source_length});
    call.require_expands(call.shape("attn_mask"), scores);
  }
  result.insert(result.end(), {from_end(query, 2), from_end(value, 1)});
  return {result};
}

}  // namespace

Rules attention_rules() {
  return {
      {attention, "scaled_dot_product_attention"},
  };
}

}  // namespace polytrace::trace::rules
