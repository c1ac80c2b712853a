// Operations that make new tensors.
#include <cmath>

#include "rules/families.h"

namespace polytrace::rules {
namespace {

Shapes sized(const Query& query) { return {to_shape(query.numbers("size"))}; }
Shapes scalar(const Query& /*call*/) { return {Shape()}; }
Shapes linspace(const Query& query) { return {{query.number("steps")}}; }
Shapes randperm(const Query& query) { return {{query.number("n")}}; }
Shapes eye(const Query& query) {
  return {{query.number("n"), query.number(query.has("m") ? "m" : "n")}};
}

// The int that a float such as `2.0` or `float(h)` stands for. Anything else stays as it is.
Expr as_whole(const Expr& number) {
  if (number.op() == guards::Op::ToFloat) return number.operands()[0];
  const auto constant = number.as_constant();
  const double* real = constant ? std::get_if<double>(&*constant) : nullptr;
  if (real == nullptr || *real != std::floor(*real) || std::abs(*real) > 0x1p32) return number;
  return static_cast<int64_t>(*real);
}

Shapes arange(const Query& query) {
  const Expr start = query.has("start") ? as_whole(query.number("start")) : 0;
  const Expr step = query.has("step") ? as_whole(query.number("step")) : 1;
  const Expr distance = as_whole(query.number("end")) - start;
  if (distance.type() == guards::Type::Int && step.type() == guards::Type::Int) {
    return {{ceil_div(distance, step)}};
  }
  if (query.is_int64("dtype")) throw NotCovered("PyTorch versions round such bounds differently");
  return {{Expr::make(guards::Op::Ceil, {Expr::make(guards::Op::TrueDiv, {distance, step})})}};
}

}  // namespace

Rules factory_rules() {
  return {
      {sized, "empty.memory_format zeros ones full new_empty new_zeros new_ones new_full"},
      {like_first, "empty_like zeros_like ones_like full_like"},
      {scalar, "scalar_tensor"},
      {arange, "arange arange.start arange.start_step"},
      {linspace, "linspace logspace"},
      {eye, "eye eye.m"},
      {sized, "empty_strided new_empty_strided"},
      {sized,
       "rand rand.generator randn randn.generator randint randint.generator randint.low "
       "randint.low_generator normal.float_float"},
      {like_first,
       "rand_like rand_like.generator randn_like randn_like.generator randint_like "
       "randint_like.low_dtype normal_ uniform_ bernoulli bernoulli.p bernoulli_.float "
       "normal.Tensor_float"},
      {randperm, "randperm randperm.generator"},
  };
}

}  // namespace polytrace::rules
