// The one account of aliasing, writes and uses that every rewrite asks.
#pragma once

#include <string_view>
#include <vector>

#include "trace/tape.h"

namespace polytrace::passes {

using ir::Argument;
using ir::Node;
using ir::ValueId;
using trace::Tape;

class Analysis {
 public:
  explicit Analysis(Tape& tape);

  // Nothing on the tape writes to its memory, so it may be read later than eager reads it.
  bool is_stable(ValueId id) const { return !written_[tape_.values[id].storage]; }
  // It must have eager's strides and memory: the caller sees it, or a write or an operation that
  // depends on layout does. Every other value may be laid out as its producer likes.
  bool keeps_layout(ValueId id) const { return fixed_[tape_.values[id].storage]; }
  int use_count(ValueId id) const { return uses_[id]; }

  // The node that makes `argument`, if `consumer` alone needs it and may do its work instead.
  Node* absorbable(const Argument& argument, const Node& consumer) const;

  // Marks a node for `sweep`.
  void drop(const Node& node) { dropped_[&node - tape_.nodes.data()] = true; }
  // Removes the dropped nodes and counts them. The analysis is stale afterwards.
  int sweep();

 private:
  Tape& tape_;
  std::vector<int> uses_;
  std::vector<int> producer_;
  std::vector<bool> written_;
  std::vector<bool> fixed_;
  std::vector<bool> dropped_;
};

// `name` is "aten::add" or "aten::add.Tensor"; the first means the overload without a name.
bool is(const Node& node, std::string_view name);
bool is(const Node* node, std::string_view name);
bool is_own_kernel(const Node& node);
// The model's own call of an operator outside ATen, which may do anything, such as communicate.
bool is_foreign(const Node& node);
// Its elements fill its memory, in some order.
bool is_dense(const ir::Metadata& metadata);
// Every tensor that it takes or makes is a float32 one on the CPU that is not empty.
bool suits_own_kernels(const Tape& tape, const Node& node);
// The constant is this int or float, wrapped in a tensor or not.
bool is_number(const Argument& argument, double number);
bool is_none(const Argument& argument);

c10::OperatorHandle find_operator(const char* name);
// Adds a value like `model` that has memory of its own.
ValueId add_value(Tape& tape, const ir::Metadata& model);
// Sends every use of value `i` to `target[i]`.
void redirect(std::span<Argument> arguments, std::span<const ValueId> target);

// The positions of the arguments of polytrace's own operators.
namespace conv {
enum : uint8_t {
  kInput,
  kWeight,
  kBias,
  kStride,
  kPadding,
  kAffine,
  kSilu,
  kUpsampled,
  kSampleBias,
  kResidual,
  kCount
};
}  // namespace conv
namespace affine {
enum : uint8_t { kInput, kAffine, kSilu };
}
namespace linear {
enum : uint8_t { kInput, kWeight, kBias, kResidual };
}

}  // namespace polytrace::passes
