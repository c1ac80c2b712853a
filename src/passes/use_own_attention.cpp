// Hands attention without a mask to polytrace's kernel, whose heads come out ready to be merged.
#include "passes/analysis.h"
#include "passes/passes.h"

namespace polytrace::passes {
namespace {

enum : uint8_t { kQuery, kKey, kValue, kMask, kDropout, kCausal, kScale };

bool has_plain_heads(const Tape& tape, const Node& node) {
  const auto& query = tape.values[node.arguments[kQuery].value()].sizes;
  const auto& key = tape.values[node.arguments[kKey].value()].sizes;
  const auto& value = tape.values[node.arguments[kValue].value()].sizes;
  const auto matches = [&](const c10::DimVector& sizes) {
    return sizes.size() == 4 && sizes[0] == query[0] && sizes[1] == query[1];
  };
  return query.size() == 4 && matches(key) && matches(value) && key[2] == value[2] &&
         key[3] == query[3];
}

}  // namespace

int use_own_attention(Tape& tape) {
  int count = 0;
  for (Node& node : tape.nodes) {
    const auto& taped = node.arguments;
    if (!is(node, "aten::scaled_dot_product_attention") || !is_none(taped[kMask]) ||
        node.has_effect() || taped[kCausal].constant.toBool() || !suits_own_kernels(tape, node) ||
        !has_plain_heads(tape, node)) {
      continue;
    }
    node.op = find_operator("polytrace::attention");
    node.arguments = {taped[kQuery], taped[kKey], taped[kValue], taped[kScale]};
    ++count;
  }
  return count;
}

}  // namespace polytrace::passes
