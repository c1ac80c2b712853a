// The CPU's kernels, for float32.
#pragma once

#include "ops/backend.h"

namespace polytrace::cpu {

const ops::Backend& backend();

}  // namespace polytrace::cpu
