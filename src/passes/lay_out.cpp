// Prepares the remaining operations for arguments whose strides are no longer the taped ones.
#include "passes/rewrite.h"

namespace polytrace::passes {
namespace {

bool reshape_for_view(Match& match, const Context& /*context*/) {
  Node reshape = match.root();
  reshape.op = find_operator(reshape.find("other") != nullptr ? "reshape_as" : "reshape");
  return !match.editor().keeps_layout(reshape.results[0].value()) &&
         match.replace_with(std::move(reshape));
}

// Given other rows, PyTorch's attention would leave its fused kernel for one of quadratic memory.
bool keep_rows_dense(Match& match, const Context& /*context*/) {
  static const Pattern kDense = op("polytrace::dense_rows");
  Node attention = match.root();
  for (Argument& rows : std::span(attention.arguments).first(3)) {
    const Node* producer = match.editor().producer(rows);
    const Value& value = match.program()[rows];
    if (producer != nullptr && !kDense.admits(*producer) &&
        !match.editor().keeps_layout(rows.value()) && value.strides.back() == 1) {
      rows = match.add(make_node("polytrace::dense_rows", {{"tensor", rows}}), value);
    }
  }
  return !match.edit().added.empty() && match.replace_with(std::move(attention));
}

}  // namespace

Rewrites laying_out() {
  return {
      {"reshape_for_view", op("view _unsafe_view view_as"), reshape_for_view, Scope::Anywhere},
      {"keep_rows_dense", op("scaled_dot_product_attention"), keep_rows_dense, Scope::Anywhere},
  };
}

}  // namespace polytrace::passes
