#include "passes/passes.h"

#include <algorithm>
#include <array>

#include "passes/analysis.h"

namespace polytrace::passes {
namespace {

enum class Needs : uint8_t { Nothing, FastCuda, Fp8 };

struct Pass {
  const char* name;
  int (*run)(trace::Tape&);
  bool exact;
  Needs needs = Needs::Nothing;
};

// Folds work backwards from a convolution, so they come in the reverse of the model's order.
constexpr std::array kPasses{
    Pass{"drop_no_ops", drop_no_ops, true},
    Pass{"drop_unused_casts", drop_unused_casts, true},
    Pass{"make_functional", make_functional, false},
    Pass{"recognize_silu", recognize_silu, false},
    Pass{"drop_copies", drop_copies, false},
    Pass{"defer_compared_inputs", defer_compared_inputs, false},
    Pass{"drop_cuda_copies", drop_cuda_copies, false, Needs::FastCuda},
    Pass{"merge_cuda_projections", merge_cuda_projections, false, Needs::FastCuda},
    Pass{"merge_projections", merge_projections, false},
    Pass{"use_fp8", use_fp8, false, Needs::Fp8},
    Pass{"fold_cuda_upsample", fold_cuda_upsample, false, Needs::FastCuda},
    Pass{"use_cuda_kernels", use_cuda_kernels, false, Needs::FastCuda},
    Pass{"fuse_cuda_additions", fuse_cuda_additions, false, Needs::FastCuda},
    Pass{"fuse_cuda_group_norm", fuse_cuda_group_norm, false, Needs::FastCuda},
    Pass{"fuse_cuda_layer_norm", fuse_cuda_layer_norm, false, Needs::FastCuda},
    Pass{"fuse_cuda_geglu", fuse_cuda_geglu, false, Needs::FastCuda},
    Pass{"use_own_kernels", use_own_kernels, false},
    Pass{"use_own_attention", use_own_attention, false},
    Pass{"fuse_norm_silu", fuse_norm_silu, false},
    Pass{"fold_padding", fold_padding, false},
    Pass{"fold_upsample", fold_upsample, false},
    Pass{"fold_norm", fold_norm, false},
    Pass{"fuse_additions", fuse_additions, false},
    Pass{"fuse_gathers", fuse_gathers, false},
    Pass{"fuse_geglu", fuse_geglu, false},
    Pass{"accept_any_layout", accept_any_layout, false},
};

}  // namespace

std::vector<std::string> optimize(trace::Tape& tape, const Options& options) {
  // Both tie a value to its exact memory in ways that the analysis does not follow.
  const auto raises = [](const ir::Node& node) { return node.error != nullptr; };
  if (tape.reshapes_in_place || std::ranges::any_of(tape.nodes, raises)) return {};

  // Fusing moves operations past one another, which one that polytrace does not know may notice.
  const bool fast_cuda = options.fast_cuda && std::ranges::none_of(tape.nodes, is_foreign);
  std::vector<std::string> fired;
  for (const Pass& pass : kPasses) {
    if ((options.exact && !pass.exact) || (pass.needs == Needs::FastCuda && !fast_cuda) ||
        (pass.needs == Needs::Fp8 && options.precision != Precision::Fp8)) {
      continue;
    }
    if (const int count = pass.run(tape)) fired.push_back(c10::str(pass.name, " x", count));
  }
  return fired;
}

}  // namespace polytrace::passes
