// Normalizations, which keep their input's shape.
#include "trace/rules/families.h"

namespace polytrace::trace::rules {
namespace {

Shapes over_channels(const Call& call) {
  const Shape& input = call.shape(0);
  for (const char* name : {"weight", "bias", "running_mean", "running_var"}) {
    if (call.has(name)) call.require_equal(input.at(1), product(call.shape(name)));
  }
  if (call.has("num_groups")) call.require(eq(mod(input.at(1), call.number("num_groups")), 0));
  return {input};
}

Shapes over_last_dims(const Call& call) {
  const Shape& input = call.shape(0);
  const auto normalized = call.numbers("normalized_shape");
  for (size_t index = 0; index < normalized.size(); ++index) {
    call.require_equal(from_end(input, normalized.size() - index), normalized[index]);
    for (const char* name : {"weight", "bias"}) {
      if (call.has(name)) call.require_equal(call.shape(name).at(index), normalized[index]);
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

}  // namespace polytrace::trace::rules
