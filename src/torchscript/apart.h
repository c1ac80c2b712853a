// Runs trials in a forked process, so that one that segfaults takes nothing else with it.
#pragma once

#include <c10/util/FunctionRef.h>

#include <functional>

#include "sweeping/sweep.h"

namespace polytrace::torchscript {

using sweeping::Trial;
using sweeping::Verdict;

// Runs `attempt` for 0 to `count` - 1 in a child, and hands each result to `receive` in this
// process until that returns false. A trial that kills the child is a crash, and a new child takes
// the rest. What `attempt` throws is thrown here as std::runtime_error.
void try_apart(size_t count, const std::function<int()>& fork,
               c10::function_ref<Trial(size_t)> attempt,
               c10::function_ref<bool(size_t, Trial)> receive);

}  // namespace polytrace::torchscript
