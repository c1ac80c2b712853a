// Entries, guards and operations as text and as JSON.
#pragma once

#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "catalog.h"

namespace polytrace::cli {

using Json = nlohmann::ordered_json;

// Any bytes may be in its strings.
void print_json(Json value);

// All that an entry's head says.
Json head_json(const Stored& entry);
Json guard_json(const guards::Guard& guard, std::span<const std::string> symbols);

// "float32 on cpu, rank 4"
std::string type_text(const graph::TensorType& type);

// Writes one graph's operations: `%7 = aten::add.Tensor(sample, weight3, <number>)`.
class GraphText {
 public:
  // Without `numbered`, all computed tensors look alike, and so do all weights.
  explicit GraphText(const graph::Specialization& specialization, bool numbered = true);

  // Every operation, then the `return`.
  std::vector<std::string> lines() const;

 private:
  std::string line(const graph::Operation& operation) const;
  std::string operand(const graph::Operand& operand) const;
  std::string operands(std::span<const graph::Operand> operands) const;

  const graph::Specialization& specialization_;
  bool numbered_;
  std::vector<std::string> symbols_;
  std::unordered_map<int32_t, std::string> names_;
};

}  // namespace polytrace::cli
