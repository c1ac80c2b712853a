// How a sharded model joins its shares, as an operator that is taped like any other:
//
//   polytrace::all_gather(Tensor share, int dim, str group, int rank, int ranks, str layer)
//
// joins every rank's `share` along `dim`. It has finished when it returns, and what it sends has
// `dim` innermost whatever the strides of `share`, so a replaying rank and a watched one agree.
#pragma once

#include <cstdint>

#include "ir/program.h"

namespace polytrace::distributed {

// Whether running the tape involves other ranks. It must then run exactly once for each call.
bool communicates(const ir::Program& tape);

// Counts this thread's exchanges, failed ones too. A call that has begun one cannot start again.
int64_t exchanges_begun();

}  // namespace polytrace::distributed
