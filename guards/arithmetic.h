// Python's arithmetic on plain numbers. Throws std::domain_error where Python would raise or
// where its result would not fit a Number.
#pragma once

#include "guards/expr.h"

namespace polytrace::guards {

int64_t checked_add(int64_t a, int64_t b);
int64_t checked_mul(int64_t a, int64_t b);
int64_t floor_quotient(int64_t a, int64_t b);
int64_t floor_remainder(int64_t a, int64_t b);
int64_t checked_gcd(int64_t a, int64_t b);

double to_double(Number number);
Number compute(Op op, Number operand);
// Pow of two ints refuses a negative exponent: the simplifier converts such operands first.
Number compute(Op op, Number a, Number b);

}  // namespace polytrace::guards
