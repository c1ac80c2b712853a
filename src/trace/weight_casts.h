// Weights that a model swaps for a wider copy through `.data` and then casts back, as it does
// when they are stored in FP8. The round trip changes only their address, which is put back.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "trace/tape.h"

namespace polytrace::trace {

// PyTorch dispatches this one operation before each assignment to `.data`.
bool announces_data_assignment(const c10::OperatorHandle& op);

// Whether `node` only copies its argument to a type that holds each of its values, or back.
bool widens(const Tape& tape, const Node& node);
bool narrows(const Tape& tape, const Node& node);

std::vector<at::Tensor> cast_weights(const Tape& tape);
// Another tensor over a cast weight's memory would be cut off from it by the round trip, so a
// replay cannot leave that out.
bool owns_memory(const at::Tensor& weight);

struct WeightCast {
  at::Tensor weight;
  at::Tensor original;  // its memory and metadata as they were
  ValueId state = kNoValue;
  ValueId wide = kNoValue;
  ValueId narrow = kNoValue;

  static WeightCast of(const at::Tensor& weight, ValueId state, ValueId wide);
  // Whether the original memory can take the place of the weight's without anyone noticing.
  bool can_end() const;
  void end() const { weight.set_data(original); }
};

// Null if the weight is not among them.
WeightCast* find_cast(std::vector<WeightCast>& casts, const at::Tensor& weight);

}  // namespace polytrace::trace
