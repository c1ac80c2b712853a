#include "backends/cpu/processor.h"

#include <ATen/cpu/Utils.h>

namespace polytrace::cpu {

Processor& processor() {
  static Processor found = [] {
    const auto capabilities = at::cpu::get_cpu_capabilities();
    const auto has = [&](const char* name) {
      return capabilities.contains(name) && capabilities.at(name).toBool();
    };
    return Processor{.bfloat16_pairs = has("avx512_bf16"),
                     .bfloat16_tiles = (has("amx_bf16") && at::cpu::init_amx()) || has("bf16"),
                     .float16_tiles = has("amx_fp16") && at::cpu::init_amx(),
                     .int8_products = at::cpu::is_avx512_vnni_supported()};
  }();
  return found;
}

}  // namespace polytrace::cpu
