// A function's specializations as text.
#pragma once

#include <string>

#include "runtime/cache.h"

namespace polytrace::runtime {

// Each graph with its guards, alternatives and rewrites.
std::string explain_graphs(const Cache& cache, Plans& plans, bool prints_plans);

}  // namespace polytrace::runtime
