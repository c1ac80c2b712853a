// Makes one product of the linear layers that split one input into heads: query, key and value.
// Their weights are joined on every call, so that nothing can go stale. That pays only where the
// input is much larger than they are.
#include <algorithm>
#include <map>

#include "passes/cuda_nodes.h"
#include "passes/passes.h"

namespace polytrace::passes {
namespace {

// Keeps each part of the result aligned as attention's fused kernels need it.
constexpr int64_t kPartMultiple = 8;

std::vector<bool> find_reshaped(const Tape& tape) {
  std::vector<bool> reshaped(tape.values.size());
  for (const Node& node : tape.nodes) {
    if (is(node, "aten::view") || is(node, "aten::reshape") || is(node, "aten::unflatten.int")) {
      reshaped[node.arguments[0].value()] = true;
    }
  }
  return reshaped;
}

bool can_merge(const Tape& tape, const Analysis& analysis, const Node& layer, int64_t least_ratio) {
  const ValueId input = layer.arguments[0].value();
  const ValueId result = layer.results[0].value();
  const auto& weight = tape.values[layer.arguments[1].value()].sizes;
  // The layer may move up, so all that it reads must be there already, and stay the same.
  bool movable =
      weight.size() == 2 && analysis.use_count(result) == 1 && !analysis.keeps_layout(result);
  ir::for_each_value(layer.arguments, [&](ValueId id) {
    movable = movable && analysis.is_stable(id) &&
              (id == input || tape.values[id].origin == ir::Value::Origin::State);
  });
  const ValueId bias = layer.arguments[2].value();
  return movable && weight[0] % kPartMultiple == 0 && layer.arguments[1].value() != input &&
         (bias == ir::kNoValue || tape.values[bias].sizes == c10::DimVector{weight[0]}) &&
         c10::multiply_integers(tape.values[input].sizes) >= least_ratio * weight[1] * weight[1];
}

// A contiguous value like `model`, but for the size of one dimension.
Argument add_resized(Tape& tape, ValueId model, int64_t dim, int64_t size) {
  ir::Metadata metadata = tape.values[model];
  metadata.sizes[dim] = size;
  metadata.requires_grad = false;
  int64_t stride = 1;
  for (int64_t i = metadata.rank() - 1; i >= 0; stride *= metadata.sizes[i--]) {
    metadata.strides[i] = stride;
  }
  return Argument::of_value(add_value(tape, metadata));
}

void append_merged(Tape& tape, std::span<const Node* const> layers, std::vector<Node>& nodes) {
  const size_t known = nodes.size();
  Argument parts{Argument::Kind::ValueList};
  std::vector<int64_t> widths;
  int64_t total = 0;
  for (const Node* layer : layers) {
    parts.values.push_back(layer->results[0].value());
    total += widths.emplace_back(tape.values[parts.values.back()].sizes.back());
  }
  Node product = *layers[0];
  for (size_t i = 1; i < 3 && !is_none(product.arguments[i]); ++i) {
    Argument list{Argument::Kind::ValueList};
    for (const Node* layer : layers) list.values.push_back(layer->arguments[i].value());
    product.arguments[i] = add_resized(tape, list.values[0], 0, total);
    nodes.push_back(
        {find_operator("aten::cat"), {list, Argument::of_constant(0)}, {product.arguments[i]}});
  }
  const int64_t last = tape.values[parts.values[0]].rank() - 1;
  product.results = {add_resized(tape, parts.values[0], last, total)};
  nodes.push_back(product);
  nodes.push_back({find_operator("aten::split_with_sizes"),
                   {product.results[0], Argument::of_constant(widths), Argument::of_constant(last)},
                   {parts}});
  for (Node& node : std::span(nodes).subspan(known)) node.modes = product.modes;
}

// `least_ratio` is of the input's rows to its columns.
int merge_where(Tape& tape, Suits suits, int64_t least_ratio) {
  if (std::ranges::any_of(tape.nodes, is_foreign)) return 0;
  const Analysis analysis(tape);
  const std::vector<bool> reshaped = find_reshaped(tape);
  std::map<std::tuple<ValueId, bool, uint16_t>, std::vector<const Node*>> groups;
  std::vector<const std::vector<const Node*>*> group_of(tape.nodes.size());
  for (size_t i = 0; i < tape.nodes.size(); ++i) {
    const Node& node = tape.nodes[i];
    if (is(node, "aten::linear") && reshaped[node.results[0].value()] && suits(tape, node) &&
        can_merge(tape, analysis, node, least_ratio)) {
      auto& group = groups[{node.arguments[0].value(), is_none(node.arguments[2]), node.modes}];
      group.push_back(&node);
      group_of[i] = &group;
    }
  }
  int count = 0;
  std::vector<Node> nodes;
  nodes.reserve(tape.nodes.size());
  for (size_t i = 0; i < tape.nodes.size(); ++i) {
    if (group_of[i] == nullptr || group_of[i]->size() == 1) {
      nodes.push_back(std::move(tape.nodes[i]));
    } else if (group_of[i]->front() == &tape.nodes[i]) {
      append_merged(tape, *group_of[i], nodes);
      ++count;
    }
  }
  tape.nodes = std::move(nodes);
  return count;
}

}  // namespace

int merge_projections(Tape& tape) { return merge_where(tape, suits_own_kernels, 8); }
int merge_cuda_projections(Tape& tape) { return merge_where(tape, suits_cuda_kernels, 2); }

}  // namespace polytrace::passes
