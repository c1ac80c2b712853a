// Normalizations, which keep their input's shape.
#include "rules/families.h"

namespace polytrace::rules {
namespace {

Shapes over_channels(const Query& query) {
  const Shape& input = query.shape(0);
  for (const char* name : {"weight", "bias", "running_mean", "running_var"}) {
    if (query.has(name)) query.require_equal(input.at(1), product(query.shape(name)));
  }
  if (query.has("num_groups")) query.require(eq(mod(input.at(1), query.number("num_groups")), 0));
  return {input};
}

Shapes over_last_dims(const Query& query) {
  const Shape& input = query.shape(0);
  const auto normalized = query.numbers("normalized_shape");
  for (size_t index = 0; index < normalized.size(); ++index) {
    query.require_equal(from_end(input, normalized.size() - index), normalized[index]);
    for (const char* name : {"weight", "bias"}) {
      if (query.has(name)) query.require_equal(query.shape(name).at(index), normalized[index]);
    }
  }
  return {input};
}

}  // namespace

Rules normalization_rules() {
  return {
      {over_channels, "group_norm batch_norm instance_norm"},
      {over_last_dims, "layer_norm rms_norm"},
      {like_first,
       "softmax.int log_softmax.int _softmax _log_softmax _safe_softmax special_softmax "
       "_weight_norm"},
  };
}

}  // namespace polytrace::rules
