// Presents a C++ model and its `inputs` to sweeps.
#pragma once

#include "polytrace/sweep.h"
#include "sweeping/warm.h"

namespace polytrace::api {

// With a strict wrapper of its own, so that exploring it leaves no mark on the user's.
sweeping::Model scout_of(const detail::Driven& model);
// With the plain model, and no subject.
sweeping::Example example_of(const detail::Invocation& call);

}  // namespace polytrace::api
