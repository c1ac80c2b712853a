// Runs trials in a forked process, so that one that segfaults takes nothing else with it.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <functional>
#include <string>

namespace polytrace::torchscript {

// The values are the marks in a report's grid.
enum class Verdict : char { Fine = '.', Crashes = 'X', Wrong = '!', ModelFails = '-', Error = 'E' };

struct Trial {
  Verdict verdict = Verdict::Fine;
  std::string detail;
};

// Runs `attempt` for 0 to `count` - 1 in a child, and hands each result to `receive` in this
// process until that returns false. A trial that kills the child is a crash, and a new child takes
// the rest. What `attempt` throws is thrown here as std::runtime_error.
void try_apart(size_t count, const std::function<int()>& fork,
               c10::function_ref<Trial(size_t)> attempt,
               c10::function_ref<bool(size_t, Trial)> receive);

}  // namespace polytrace::torchscript
