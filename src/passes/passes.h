// Rewrites of a tape whose sizes are known. Each returns the number of places it changed.
#pragma once

#include <string>
#include <vector>

#include "polytrace/options.h"
#include "trace/tape.h"

namespace polytrace::passes {

// Runs them all in order, or those that `options` allow.
// Returns what fired, as "name x count".
std::vector<std::string> optimize(trace::Tape& tape, const Options& options);

int drop_no_ops(trace::Tape& tape);
int drop_unused_casts(trace::Tape& tape);
int make_functional(trace::Tape& tape);
int recognize_silu(trace::Tape& tape);
int drop_copies(trace::Tape& tape);
int defer_compared_inputs(trace::Tape& tape);
int merge_projections(trace::Tape& tape);
int use_fp8(trace::Tape& tape);
int use_own_kernels(trace::Tape& tape);
int use_own_attention(trace::Tape& tape);
int fuse_norm_silu(trace::Tape& tape);
int fold_padding(trace::Tape& tape);
int fold_upsample(trace::Tape& tape);
int fold_norm(trace::Tape& tape);
int fuse_additions(trace::Tape& tape);
int fuse_gathers(trace::Tape& tape);
int fuse_geglu(trace::Tape& tape);
int accept_any_layout(trace::Tape& tape);

int drop_cuda_copies(trace::Tape& tape);
int merge_cuda_projections(trace::Tape& tape);
int fold_cuda_upsample(trace::Tape& tape);
int use_cuda_kernels(trace::Tape& tape);
int fuse_cuda_additions(trace::Tape& tape);
int fuse_cuda_group_norm(trace::Tape& tape);
int fuse_cuda_layer_norm(trace::Tape& tape);
int fuse_cuda_geglu(trace::Tape& tape);

}  // namespace polytrace::passes
