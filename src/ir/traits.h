// What an operator is, beyond its schema.
#pragma once

#include <ATen/core/ivalue.h>

#include <cstdint>
#include <span>

namespace c10 {
class OperatorHandle;
}

namespace polytrace::ir {

struct Node;
struct Program;

// Traits are sets of these.
enum Trait : uint16_t {
  kDraws = 1 << 0,          // random numbers
  kCommunicates = 1 << 1,   // with other ranks, and so runs exactly once for each call
  kBarrier = 1 << 2,        // unknown, so it may do anything, and nothing crosses it
  kIgnoresLayout = 1 << 3,  // gives the same values for any strides of its arguments
  kCapturable = 1 << 4,     // only launches kernels, so a CUDA graph can hold it
  kElementwise = 1 << 5,    // each result is made of single elements: no sum, no product of rows
  kSteep = 1 << 6,          // a rounding error in an argument need not stay small
  kSteepInDivisor = 1 << 7,
  kNeverFails = 1 << 8,      // whatever the values, so it may be left out if nothing needs it
  kCommutes = 1 << 9,        // in its first two arguments
  kReadsMetadata = 1 << 10,  // and answers with something other than a tensor
  kFused = 1 << 11,          // has a reference in ATen, and kernels in the backends
  kView = 1 << 12,  // its results lie in its first argument's memory, which it does not read
  kCopiesIfItMust = 1 << 13,  // a view only where the strides allow one
  kMayRefuse = 1 << 14,       // arguments that its shape rule accepts
  kSizedByValues = 1 << 15,   // those of its integer or boolean arguments
};
using Traits = uint16_t;

// Those that keep their order among each other, and are never left out.
inline constexpr Traits kEffects = kDraws | kCommunicates | kBarrier;

// Of the node's operator with the node's arguments.
Traits traits_of(const Program& program, const Node& node);

// Whether this is attention over rows that are not dense, which PyTorch's fused kernels refuse.
bool attends_unfused(const Program& program, const Node& node);

// Whether this is a GroupNorm that would lose digits channels-last, where the mean is far above the
// spread: one in float64, or one without weights, which subtracts the mean first.
bool normalizes_by_layout(const Program& program, const Node& node);

// Whether the operation may write to its argument at `index`.
bool writes(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments, size_t index);

}  // namespace polytrace::ir
