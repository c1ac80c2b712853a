#include "backends/cpu/processor.h"

#include <ATen/cpu/Utils.h>

namespace polytrace::cpu {
namespace {

// On Intel's processors the instruction has half the peak of float32, and on AMD's twice it.
bool multiplies_pairs_fast() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace

Processor& processor() {
  static Processor found = [] {
    const auto capabilities = at::cpu::get_cpu_capabilities();
    const auto has = [&](const char* name) {
      return capabilities.contains(name) && capabilities.at(name).toBool();
    };
    return Processor{.bfloat16_pairs = has("avx512_bf16") && multiplies_pairs_fast(),
                     .bfloat16_tiles = (has("amx_bf16") && at::cpu::init_amx()) || has("bf16"),
                     .float16_tiles = has("amx_fp16") && at::cpu::init_amx(),
                     .int8_quads = has("avx512_vnni"),
                     .int8_tiles = has("amx_int8") && at::cpu::init_amx()};
  }();
  return found;
}

}  // namespace polytrace::cpu
