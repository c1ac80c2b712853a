// Turns a tape into the program that a replay runs.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ir/program.h"
#include "ops/backend.h"
#include "polytrace/options.h"

namespace polytrace::passes {

// Null for a device that has none.
using BackendOf = std::function<const ops::Backend*(c10::Device)>;

// Returns the rewrites that fired, as "name x count".
std::vector<std::string> optimize(ir::Program& program, const Options& options,
                                  const BackendOf& backend_of);

// For tests, which must not misspell one.
std::vector<std::string_view> rewrite_names();

// Whether it rounds what it has computed to 8 bits, and computes on with that. Any other rounding
// before would move some values by a whole step, so only exact rewrites are made.
bool quantizes_activations(const ir::Program& program);

}  // namespace polytrace::passes
