// Finds the programs that a faulty rewrite leaves behind, before they run.
#pragma once

#include "ir/program.h"

namespace polytrace::ir {

// Throws std::logic_error unless every node fits its schema, and every value is made once, before
// it is used.
void verify(const Program& program);

}  // namespace polytrace::ir
