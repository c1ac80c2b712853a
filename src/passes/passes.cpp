#include "passes/passes.h"

#include <algorithm>
#include <array>

namespace polytrace::passes {
namespace {

struct Pass {
  const char* name;
  int (*run)(trace::Tape&);
  bool exact;
};

// Folds work backwards from a convolution, so they come in the reverse of the model's order.
constexpr std::array kPasses{
    Pass{"drop_no_ops", drop_no_ops, true},
    Pass{"drop_unused_casts", drop_unused_casts, true},
    Pass{"make_functional", make_functional, false},
    Pass{"drop_copies", drop_copies, false},
    Pass{"use_own_kernels", use_own_kernels, false},
    Pass{"use_own_attention", use_own_attention, false},
    Pass{"fuse_norm_silu", fuse_norm_silu, false},
    Pass{"fold_padding", fold_padding, false},
    Pass{"fold_upsample", fold_upsample, false},
    Pass{"fold_norm", fold_norm, false},
    Pass{"fuse_additions", fuse_additions, false},
    Pass{"fuse_geglu", fuse_geglu, false},
    Pass{"accept_any_layout", accept_any_layout, false},
};

}  // namespace

std::vector<std::string> optimize(trace::Tape& tape, bool exact) {
  // Both tie a value to its exact memory in ways that the analysis does not follow.
  const auto raises = [](const trace::Node& node) { return node.error != nullptr; };
  if (tape.reshapes_in_place || std::ranges::any_of(tape.nodes, raises)) return {};

  std::vector<std::string> fired;
  for (const Pass& pass : kPasses) {
    if (exact && !pass.exact) continue;
    if (const int count = pass.run(tape)) fired.push_back(c10::str(pass.name, " x", count));
  }
  return fired;
}

}  // namespace polytrace::passes
