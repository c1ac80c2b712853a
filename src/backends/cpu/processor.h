// What this processor offers beyond Highway's instruction sets.
#pragma once

namespace polytrace::cpu {

struct Processor {
  bool bfloat16_pairs;  // AVX-512's product of them, where it beats float32
  bool bfloat16_tiles;  // AMX, or Arm's matrix products, which only PyTorch's kernels use
  bool float16_tiles;
  bool int8_quads;  // AVX-512's VNNI
  bool int8_tiles;
};

// The tests change it, to take the other processors' paths.
Processor& processor();

}  // namespace polytrace::cpu
