// Runs linear layers through scaled FP8 products.
#include "backends/cuda/fp8.h"
#include "passes/cuda_nodes.h"
#include "passes/passes.h"

namespace polytrace::passes {

int use_fp8(Tape& tape) {
  int count = 0;
  for (Node& node : tape.nodes) {
    if (!is(node, "aten::linear")) continue;
    const std::vector<Argument> taped = node.arguments;
    const auto& weight = tape.values[taped[1].value()].sizes;
    const ir::Value& result = tape.values[node.results[0].value()];
    const auto fits = [](int64_t side) { return side > 0 && side % cuda::kFp8Multiple == 0; };
    if (weight.size() != 2 || !fits(weight[0]) || !fits(weight[1]) ||
        c10::multiply_integers(result.sizes) == 0 ||
        (!is_none(taped[2]) && tape.values[taped[2].value()].sizes != c10::DimVector{weight[0]}) ||
        !cuda::has_fp8_products(result.device, result.dtype)) {
      continue;
    }
    node.op = find_operator("polytrace::fp8_linear");
    node.arguments = {taped[0], taped[1], or_none(taped[2]), Argument::of_constant(result.dtype),
                      Argument::of_constant(false)};
    ++count;
  }
  return count;
}

}  // namespace polytrace::passes
