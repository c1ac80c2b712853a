// Operations on each element, and others that keep their input's shape.
#include "rules/families.h"

namespace polytrace::rules {
namespace {

Shapes broadcast_all(const Query& query) {
  Shape result;
  for (int position = 0; position < query.argument_count(); ++position) {
    for (const Shape* shape : query.shapes(position)) {
      if (shape != nullptr) result = query.broadcast(result, *shape);
    }
  }
  return {result};
}

Shapes in_place(const Query& query) {
  for (int position = 1; position < query.argument_count(); ++position) {
    for (const Shape* shape : query.shapes(position)) {
      if (shape != nullptr) query.require_expands(*shape, query.shape(0));
    }
  }
  return {query.shape(0)};
}

Shapes glu(const Query& query) {
  Shape result = query.shape(0);
  Expr& length = result.at(query.dim("dim", result.size()));
  query.require(eq(mod(length, 2), 0));
  length = floor_div(length, 2);
  return {result};
}

// A complex transform pads or trims its input to the given lengths, where -1 keeps one.
Shapes fourier(const Query& query) {
  Shape result = query.shape(0);
  const auto lengths = query.numbers(1);
  const auto dims = query.numbers("dim");
  for (size_t index = 0; index < lengths.size(); ++index) {
    const size_t dim = dims.empty() ? result.size() - lengths.size() + index
                                    : query.dim(dims[index], result.size());
    if (query.decide(le(0, lengths[index]))) result.at(dim) = lengths[index];
  }
  return {result};
}

}  // namespace

Rules pointwise_rules() {
  return {
      {like_first,
       "abs absolute neg negative sign sgn exp exp2 expm1 log log2 log10 log1p sqrt rsqrt square "
       "reciprocal sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv "
       "sinc floor ceil round round.decimals trunc frac sigmoid logit relu relu6 leaky_relu elu "
       "selu celu gelu silu mish hardtanh hardsigmoid hardswish softplus log_sigmoid threshold "
       "nan_to_num logical_not bitwise_not isnan isinf isfinite isposinf isneginf angle deg2rad "
       "rad2deg prelu"},
      {like_first,
       "abs_ absolute_ neg_ negative_ sign_ sgn_ exp_ exp2_ expm1_ log_ log2_ log10_ log1p_ "
       "sqrt_ rsqrt_ square_ reciprocal_ sin_ cos_ tan_ asin_ acos_ atan_ sinh_ cosh_ tanh_ "
       "asinh_ acosh_ atanh_ erf_ erfc_ erfinv_ sinc_ floor_ ceil_ round_ round_.decimals trunc_ "
       "frac_ sigmoid_ logit_ relu_ relu6_ leaky_relu_ elu_ selu_ celu_ gelu_ silu_ mish_ "
       "hardtanh_ hardsigmoid_ hardswish_ threshold_ nan_to_num_ logical_not_ bitwise_not_ "
       "deg2rad_ rad2deg_"},
      {broadcast_all,
       "add.Tensor add.Scalar sub.Tensor sub.Scalar subtract.Tensor subtract.Scalar rsub.Tensor "
       "rsub.Scalar mul.Tensor mul.Scalar multiply.Tensor multiply.Scalar div.Tensor div.Scalar "
       "div.Tensor_mode div.Scalar_mode divide.Tensor divide.Scalar divide.Tensor_mode "
       "divide.Scalar_mode true_divide.Tensor true_divide.Scalar floor_divide "
       "floor_divide.Scalar remainder.Tensor remainder.Scalar remainder.Scalar_Tensor "
       "fmod.Tensor fmod.Scalar pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar atan2 hypot "
       "xlogy.Tensor xlogy.Scalar_Other xlogy.Scalar_Self copysign.Tensor copysign.Scalar "
       "logaddexp maximum minimum fmax fmin eq.Tensor eq.Scalar ne.Tensor ne.Scalar lt.Tensor "
       "lt.Scalar le.Tensor le.Scalar gt.Tensor gt.Scalar ge.Tensor ge.Scalar greater.Tensor "
       "greater.Scalar less.Tensor less.Scalar greater_equal.Tensor greater_equal.Scalar "
       "less_equal.Tensor less_equal.Scalar not_equal.Tensor not_equal.Scalar isclose "
       "logical_and logical_or logical_xor bitwise_and.Tensor bitwise_and.Scalar "
       "bitwise_and.Scalar_Tensor bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor "
       "bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor __and__.Scalar "
       "__and__.Tensor __or__.Tensor __or__.Scalar __xor__.Tensor __xor__.Scalar "
       "__lshift__.Tensor __lshift__.Scalar __rshift__.Tensor __rshift__.Scalar clamp "
       "clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor clip clip.Tensor "
       "lerp.Scalar lerp.Tensor addcmul addcdiv masked_fill.Scalar masked_fill.Tensor polar "
       "complex max.other min.other where.self where.ScalarSelf where.ScalarOther where.Scalar"},
      {in_place,
       "add_.Tensor add_.Scalar sub_.Tensor sub_.Scalar subtract_.Tensor subtract_.Scalar "
       "mul_.Tensor mul_.Scalar multiply_.Tensor multiply_.Scalar div_.Tensor div_.Tensor_mode "
       "div_.Scalar div_.Scalar_mode divide_.Tensor divide_.Tensor_mode divide_.Scalar_mode "
       "divide_.Scalar true_divide_.Tensor true_divide_.Scalar floor_divide_.Tensor "
       "floor_divide_.Scalar remainder_.Tensor remainder_.Scalar fmod_.Tensor fmod_.Scalar "
       "pow_.Scalar pow_.Tensor atan2_ hypot_ xlogy_.Tensor xlogy_.Scalar_Other copysign_.Tensor "
       "copysign_.Scalar eq_.Scalar eq_.Tensor ne_.Scalar ne_.Tensor lt_.Scalar lt_.Tensor "
       "le_.Scalar le_.Tensor gt_.Scalar gt_.Tensor ge_.Scalar ge_.Tensor greater_.Scalar "
       "greater_.Tensor less_.Scalar less_.Tensor greater_equal_.Scalar greater_equal_.Tensor "
       "less_equal_.Scalar less_equal_.Tensor not_equal_.Scalar not_equal_.Tensor logical_and_ "
       "logical_or_ logical_xor_ bitwise_and_.Tensor bitwise_and_.Scalar bitwise_or_.Tensor "
       "bitwise_or_.Scalar bitwise_xor_.Tensor bitwise_xor_.Scalar clamp_ clamp_.Tensor "
       "clamp_min_ clamp_min_.Tensor clamp_max_ clamp_max_.Tensor clip_ clip_.Tensor "
       "lerp_.Scalar lerp_.Tensor addcmul_ addcdiv_ masked_fill_.Scalar masked_fill_.Tensor "
       "__iand__.Tensor __iand__.Scalar __ior__.Tensor __ior__.Scalar __ixor__.Tensor "
       "__ixor__.Scalar copy_"},
      {like_first,
       "to.dtype to.device to.other to.dtype_layout _to_copy type_as clone contiguous "
       "lift_fresh_copy fill_.Scalar fill_.Tensor zero_ triu triu_ tril tril_ fft_fftshift "
       "fft_ifftshift"},
      {like_first,
       "dropout dropout_ feature_dropout feature_dropout_ alpha_dropout native_dropout"},
      {glu, "glu"},
      {fourier, "fft_fft fft_ifft fft_fft2 fft_ifft2 fft_fftn fft_ifftn"},
  };
}

}  // namespace polytrace::rules
