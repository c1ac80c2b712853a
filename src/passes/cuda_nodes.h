// What the rewrites for CUDA tapes share.
#pragma once

#include "passes/analysis.h"

namespace polytrace::passes {

// It runs without autocast on a device that has polytrace's CUDA kernels, and every tensor that it
// takes or makes is there, is not empty, and has the same one of their three types.
bool suits_cuda_kernels(const Tape& tape, const Node& node);

// `suits_own_kernels` or `suits_cuda_kernels`, for a rewrite that both devices have.
using Suits = bool (*)(const Tape&, const Node&);

// Null stays null, and an undefined tensor becomes it.
inline Argument or_none(const Argument& argument) {
  return is_none(argument) ? Argument{} : argument;
}

// Whether a list of ints holds nothing but `number`.
bool is_all(const Argument& list, int64_t number);

// The positions of the arguments of operators.
namespace aten_conv {
enum : uint8_t { kInput, kWeight, kBias, kStride, kPadding, kDilation, kGroups };
}
namespace cuda_add {
enum : uint8_t { kInput, kBias, kSampleBias, kResidual };
}
namespace cuda_group_norm {
enum : uint8_t { kInput, kBias, kSampleBias, kGroups, kWeight, kShift, kEps, kSilu };
}
namespace cuda_layer_norm {
enum : uint8_t { kInput, kResidual, kWeight, kShift, kEps };
}

}  // namespace polytrace::passes
