// Proofs about `//` and `%` by cases on the remainders of symbols.
#pragma once

#include "guards/expr.h"
#include "guards/interval.h"

namespace polytrace::guards {

// Whether `goal` is found to hold for all sizes that satisfy `ranges` and `conditions`.
// With h written as 4k, 4k + 1, 4k + 2 and 4k + 3 in turn, `h // 4` simplifies away.
bool holds_in_every_case(const Expr& goal, std::span<const Expr> conditions,
                         const KnownRanges& ranges);

}  // namespace polytrace::guards
