// A program as text, for people.
#pragma once

#include <string>
#include <string_view>

#include "ir/program.h"

namespace polytrace::ir {

// A line for each node, after `indent`:
//
//   v2: float32[1, 8, 4, 4] = polytrace::conv2d@cpu(v1, w0, bias=w1, silu=True)
//
// Inputs and results are v0, v1..., and weights w0, w1... Arguments that have their default are
// left out. `@` names the backend whose kernel runs, and `!` follows a result that is given eager's
// layout.
std::string to_text(const Program& program, std::string_view indent = "");

}  // namespace polytrace::ir
