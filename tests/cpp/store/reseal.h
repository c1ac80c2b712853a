// Lets a changed entry past the checks of its sizes and checksums, to the parser behind them.
#pragma once

#include <algorithm>
#include <string>

#include "graph/hasher.h"
#include "store/entry.h"

namespace polytrace::store::testing {

inline std::string resealed(std::string_view file) {
  Reader in(file);
  Writer out{std::string(in.take(12))};
  const std::string_view sections = file.substr(kPreambleBytes);
  const std::string_view head = sections.substr(0, in.fixed(4));
  const std::string_view body = sections.substr(head.size());
  out.fixed(head.size(), 4);
  out.fixed(body.size(), 4);
  out.fixed(graph::hash_bytes(head), 8);
  out.fixed(graph::hash_bytes(body), 8);
  return out.bytes.append(sections);
}

// Does to an entry all that the runtime and the CLI do.
inline void use(const graph::Specialization& decoded) {
  const auto names = symbol_names(decoded);
  for (const guards::Guard& guard : decoded.guards) to_string(guard, names);
  for (const graph::Operation& operation : decoded.graph->operations) {
    for (const graph::Operand& operand : operation.operands) to_string(operand.number, names);
  }
  describe_sizes(decoded, decoded.example_sizes);
  guards::admits(decoded.guards, decoded.example_sizes);
  find_difference(*decoded.graph, decoded.example_sizes, *decoded.graph);
  graph::Specialization reordered = decoded;
  std::ranges::reverse(reordered.input_names);
  ++reordered.graph_hash;
  share_graph(decoded, reordered);
  encode(decoded);
}

}  // namespace polytrace::store::testing
