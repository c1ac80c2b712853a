#include "graph/specialization.h"

#include "graph/hasher.h"

namespace polytrace::graph {

uint64_t id_of(const Specialization& specialization) {
  Hasher hasher;
  hasher.add(specialization.model);
  hasher.add(specialization.torch_version);
  hasher.add(specialization.graph_hash);
  for (const guards::Guard& guard : specialization.guards) hasher.add(guard.condition.hash());
  return hasher.digest();
}

std::vector<std::string> symbol_names(const Specialization& specialization) {
  std::vector<std::string> names;
  for (size_t input = 0; input < specialization.input_names.size(); ++input) {
    for (int dim = 0; dim < specialization.graph->inputs[input].rank; ++dim) {
      names.push_back(specialization.input_names[input] + ".size(" + std::to_string(dim) + ")");
    }
  }
  return names;
}

std::string describe_sizes(const Specialization& specialization, std::span<const int64_t> sizes) {
  std::string text;
  size_t symbol = 0;
  for (size_t input = 0; input < specialization.input_names.size(); ++input) {
    const int rank = specialization.graph->inputs[input].rank;
    text += (input ? ", " : "") + specialization.input_names[input] + (rank ? "=" : "=scalar");
    for (int dim = 0; dim < rank; ++dim) text += (dim ? "x" : "") + std::to_string(sizes[symbol++]);
  }
  return text.empty() ? "no tensors" : text;
}

}  // namespace polytrace::graph
