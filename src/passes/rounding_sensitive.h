// Finds the values in which a rounding error would not stay small.
#pragma once

#include <vector>

#include "trace/tape.h"

namespace polytrace::passes {

// For each value, whether its elements reach a comparison, a rounding, a divisor or the like one by
// one, with no layer or reduction in between.
std::vector<bool> find_rounding_sensitive(const trace::Tape& tape);

}  // namespace polytrace::passes
