// Memory for activations and scratch space that keeps its pages from one replay to the next.
#pragma once

#include <ATen/core/Tensor.h>

namespace polytrace::cpu {

// An uninitialized CPU tensor. Its memory returns to the arena with its last view.
at::Tensor arena_empty(at::IntArrayRef sizes, at::IntArrayRef strides,
                       at::ScalarType dtype = at::kFloat);

bool lives_in_arena(const at::Tensor& tensor);

// Hands unused pages back to the system, all but the first `kept_bytes` or a sixteenth of the
// machine's memory, whichever is less. Cheap when there are none.
void trim_arena(size_t kept_bytes);

// The bytes that the arena has touched and not handed back.
size_t arena_resident_bytes();

}  // namespace polytrace::cpu
