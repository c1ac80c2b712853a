#include "passes/rewrite.h"

#include "ops/element_of.h"

namespace polytrace::passes {

bool Context::is_rounding_sensitive(const Node& node) const {
  const auto id = static_cast<size_t>(node.results[0].value());
  return id < rounding_sensitive.size() && rounding_sensitive[id];
}

bool is_cast(const Program& program, const Node& node) {
  static const Pattern kCast = op(kCasts);
  return kCast.admits(node) && node.is(kIgnoresLayout) && node.arguments[0].value() != kNoValue &&
         program[node.arguments[0]].device == program[node.results[0]].device;
}

Argument before_widening(Match& match, const Argument& tensor) {
  const Node* cast = match.editor().producer(tensor);
  if (cast == nullptr || !is_cast(match.program(), *cast) ||
      match.program()[tensor].dtype != at::kFloat ||
      !ops::is_computed(match.program()[cast->arguments[0]].dtype)) {
    return tensor;
  }
  match.edit().repeated.push_back(cast);
  return cast->arguments[0];
}

c10::IValue type_unless_like(const Value& result, const Value& input) {
  return result.dtype == input.dtype ? c10::IValue() : c10::IValue(result.dtype);
}

Metadata resized(Metadata model, int64_t dim, int64_t size) {
  model.sizes[dim] = size;
  model.requires_grad = false;
  for (int64_t i = model.rank() - 1, stride = 1; i >= 0; stride *= model.sizes[i--])
    model.strides[i] = stride;
  return model;
}

}  // namespace polytrace::passes
