#include "guards/arithmetic.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <stdexcept>

namespace polytrace::guards {
namespace {

[[noreturn]] void overflow() { throw std::domain_error("overflow in a size expression"); }

template <typename T>
void check_divisor(T divisor) {
  if (divisor == 0) throw std::domain_error("division by zero in a size expression");
}

uint64_t magnitude(int64_t value) {
  return value < 0 ? -static_cast<uint64_t>(value) : static_cast<uint64_t>(value);
}

// Python rounds once, even when the operands do not fit a double.
double divide_ints(int64_t a, int64_t b) {
  check_divisor(b);
  const int shift = 63 + std::countl_zero(magnitude(a));
  const __uint128_t scaled = static_cast<__uint128_t>(magnitude(a)) << shift;
  const __uint128_t quotient = (scaled / magnitude(b)) | (scaled % magnitude(b) != 0 ? 1 : 0);
  const double result = std::ldexp(static_cast<double>(quotient), -shift);
  return (a < 0) != (b < 0) ? -result : result;
}

int64_t int_power(int64_t base, int64_t exponent) {
  if (exponent < 0) throw std::domain_error("negative exponent in an integer power");
  int64_t result = 1;
  for (; exponent > 0; exponent /= 2) {
    if (exponent % 2 == 1) result = checked_mul(result, base);
    if (exponent > 1) base = checked_mul(base, base);
  }
  return result;
}

double float_power(double base, double exponent) {
  const double result = std::pow(base, exponent);
  if (std::isfinite(base) && std::isfinite(exponent) && !std::isfinite(result)) {
    throw std::domain_error("a power in a size expression has no finite real value");
  }
  return result;
}

double float_remainder(double a, double b) {
  check_divisor(b);
  const double remainder = std::fmod(a, b);
  if (remainder == 0) return std::copysign(0.0, b);
  return (remainder < 0) != (b < 0) ? remainder + b : remainder;
}

// Not floor(a / b): 1 // 0.1 is 9.
double float_quotient(double a, double b) {
  check_divisor(b);
  const double remainder = std::fmod(a, b);
  double quotient = (a - remainder) / b;
  if (remainder != 0 && (remainder < 0) != (b < 0)) quotient -= 1;
  if (quotient == 0) return std::copysign(0.0, a / b);
  const double whole = std::floor(quotient);
  return quotient - whole > 0.5 ? whole + 1 : whole;
}

int64_t whole_to_int(double whole) {
  if (!(whole >= -0x1p63 && whole < 0x1p63)) overflow();
  return static_cast<int64_t>(whole);
}

// Holds every int and every double, so that the two compare exactly.
long double widen(Number number) {
  static_assert(std::numeric_limits<long double>::digits >= 64);
  return std::visit([](auto value) { return static_cast<long double>(value); }, number);
}

Number compute_ints(Op op, int64_t a, int64_t b) {
  switch (op) {
    case Op::Add:
      return checked_add(a, b);
    case Op::Mul:
      return checked_mul(a, b);
    case Op::FloorDiv:
      return floor_quotient(a, b);
    case Op::Mod:
      return floor_remainder(a, b);
    case Op::Min:
      return std::min(a, b);
    case Op::Max:
      return std::max(a, b);
    case Op::TrueDiv:
      return divide_ints(a, b);
    case Op::Pow:
      return int_power(a, b);
    default:
      throw std::invalid_argument("not an arithmetic operation");
  }
}

double compute_floats(Op op, double a, double b) {
  switch (op) {
    case Op::Add:
      return a + b;
    case Op::Mul:
      return a * b;
    case Op::FloorDiv:
      return float_quotient(a, b);
    case Op::Mod:
      return float_remainder(a, b);
    case Op::Min:
      return std::min(a, b);
    case Op::Max:
      return std::max(a, b);
    case Op::TrueDiv:
      check_divisor(b);
      return a / b;
    case Op::Pow:
      return float_power(a, b);
    default:
      throw std::invalid_argument("not an arithmetic operation");
  }
}

}  // namespace

int64_t checked_add(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) overflow();
  return sum;
}

int64_t checked_mul(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) overflow();
  return product;
}

int64_t floor_quotient(int64_t a, int64_t b) {
  check_divisor(b);
  if (b == -1) return checked_mul(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

int64_t floor_remainder(int64_t a, int64_t b) {
  check_divisor(b);
  if (b == -1) return 0;
  const int64_t remainder = a % b;
  return remainder != 0 && (remainder < 0) != (b < 0) ? remainder + b : remainder;
}

int64_t checked_gcd(int64_t a, int64_t b) {
  const uint64_t divisor = std::gcd(magnitude(a), magnitude(b));
  if (divisor > std::numeric_limits<int64_t>::max()) overflow();
  return static_cast<int64_t>(divisor);
}

double to_double(Number number) {
  return std::visit([](auto value) { return static_cast<double>(value); }, number);
}

Number compute(Op op, Number operand) {
  if (op == Op::Not) return !std::get<bool>(operand);
  if (op == Op::ToFloat) return to_double(operand);
  const double* value = std::get_if<double>(&operand);
  if (value == nullptr) return operand;
  return whole_to_int(op == Op::Floor ? std::floor(*value) : std::ceil(*value));
}

Number compute(Op op, Number a, Number b) {
  switch (op) {
    case Op::Eq:
      return widen(a) == widen(b);
    case Op::Ne:
      return widen(a) != widen(b);
    case Op::Lt:
      return widen(a) < widen(b);
    case Op::Le:
      return widen(a) <= widen(b);
    case Op::And:
      return std::get<bool>(a) && std::get<bool>(b);
    case Op::Or:
      return std::get<bool>(a) || std::get<bool>(b);
    default:
      break;
  }
  if (std::holds_alternative<int64_t>(a) && std::holds_alternative<int64_t>(b)) {
    return compute_ints(op, std::get<int64_t>(a), std::get<int64_t>(b));
  }
  return compute_floats(op, to_double(a), to_double(b));
}

}  // namespace polytrace::guards
