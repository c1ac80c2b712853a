#include "cases.h"

#include <limits>

namespace polytrace::rules::testing {
namespace {

using guards::Expr;
using Cases = std::vector<Case>;

// NOLINTBEGIN(bugprone-throwing-static-initialization): a throw here just fails the test program.
const Expr B = Expr::symbol(0);
const Expr C = Expr::symbol(1);
const Expr D = Expr::symbol(2);
const Expr H = Expr::symbol(3);
const Expr W = Expr::symbol(4);
const Expr L = Expr::symbol(5);

constexpr Expect kGuards = Expect::Guards;
constexpr Expect kNoShapes = Expect::NoShapes;
constexpr int kDouble = 7;  // c10::ScalarType::Double
const Expr kOpenEnd = std::numeric_limits<int64_t>::max();
const Option kEmptyList(std::vector<Expr>{});
const TensorSpec kScalar(Holds::Floats, {});
const TensorSpec kNone(Holds::Nothing, {});
// NOLINTEND(bugprone-throwing-static-initialization)

Expr real(double value) { return Expr::constant(value); }
TensorSpec indices(std::vector<Expr> shape) { return {Holds::Indices, std::move(shape)}; }
TensorSpec mask(std::vector<Expr> shape) { return {Holds::Mask, std::move(shape)}; }
TensorSpec complex(std::vector<Expr> shape) { return {Holds::Complex, std::move(shape)}; }

Cases convolution_cases() {
  return {
      {"conv1d conv1d.padding conv_transpose1d",
       {{B, 2, W}, {2, 2, 3}, {2}},
       {{"stride", 2}, {"dilation", 2}}},
      {"conv2d convolution _convolution _convolution.deprecated",
       {{B, 4, H, W}, {6, 2, 3, 2}, {6}},
       {{"stride", {2, 1}},
        {"padding", {1, 0}},
        {"dilation", {1, 2}},
        {"groups", 2},
        {"output_padding", {0, 0}}}},
      {"conv2d", {{C, H, W}, {2, D, L, 1}}, {{"stride", B}}, kGuards},
      {"conv3d conv3d.padding conv_transpose3d.input",
       {{B, 2, D, H, W}, {2, 2, 1, 3, 3}},
       {{"stride", {1, 2, 3}}}},
      {"conv2d.padding _convolution_mode", {{B, 2, H, W}, {3, 2, 3, 5}}, {{"padding", "same"}}},
      {"conv_transpose2d.input convolution",
       {{B, 4, H, W}, {4, 3, 3, 4}, {6}},
       {{"stride", {2, 3}},
        {"padding", {1, 1}},
        {"output_padding", {1, 2}},
        {"groups", 2},
        {"transposed", 1}}},
      {"conv_transpose2d.input", {{C, H, W}, {C, D, 2, 2}}, {{"dilation", 2}}},
  };
}

Cases pooling_cases() {
  return {
      {"avg_pool1d max_pool1d max_pool1d_with_indices",
       {{B, C, W}},
       {{"kernel_size", 2}, {"stride", 3}, {"padding", 1}, {"ceil_mode", 1}}},
      {"avg_pool2d max_pool2d max_pool2d_with_indices",
       {{B, C, H, W}},
       {{"kernel_size", {3, 2}}, {"stride", 2}, {"padding", 1}, {"ceil_mode", 1}}},
      {"max_pool2d",
       {{C, H, W}},
       {{"kernel_size", {2, 3}}, {"stride", {3, 2}}, {"dilation", {2, 1}}, {"ceil_mode", 1}}},
      {"avg_pool2d max_pool2d", {{B, C, H, W}}, {{"kernel_size", {H, 2}}}},
      {"avg_pool2d",
       {{B, C, H, W}},
       {{"kernel_size", {D, 1}}, {"stride", {L, 2}}, {"ceil_mode", 1}}},
      {"avg_pool3d max_pool3d max_pool3d_with_indices",
       {{B, 2, D, H, W}},
       {{"kernel_size", {1, 2, 3}}, {"stride", 2}}},
      {"adaptive_avg_pool1d adaptive_max_pool1d", {{B, C, W}}, {{"output_size", L}}},
      {"adaptive_avg_pool2d adaptive_max_pool2d _adaptive_avg_pool2d",
       {{C, H, W}},
       {{"output_size", {L, 2}}}},
      {"adaptive_avg_pool3d adaptive_max_pool3d _adaptive_avg_pool3d",
       {{B, 2, D, H, W}},
       {{"output_size", {1, L, 2}}}},
  };
}

Cases padding_and_resampling_cases() {
  return {
      {"pad constant_pad_nd _pad_circular", {{B, C, H, W}}, {{"pad", {0, 1, -1, 2}}}},
      {"pad", {{B, C, H, W}}, {{"pad", {0, mod(-W, 4), D - 3, 0}}}},
      {"pad", {{B, 2, D, H, W}}, {{"pad", {0, 0, 0, 0, 2, 0}}, {"mode", "replicate"}}},
      {"pad", {{B, C, H, W}}, {{"pad", {1, 0, 2, 1}}, {"mode", "reflect"}}},
      {"reflection_pad1d replication_pad1d", {{B, C, W}}, {{"padding", {1, 2}}}},
      {"reflection_pad2d replication_pad2d", {{B, C, H, W}}, {{"padding", {1, 0, -1, 2}}}},
      {"reflection_pad3d replication_pad3d", {{B, 2, D, H, W}}, {{"padding", {1, 0, 0, 1, 2, 1}}}},
      {"upsample_nearest1d _upsample_nearest_exact1d upsample_linear1d upsample_nearest1d.vec "
       "_upsample_nearest_exact1d.vec upsample_linear1d.vec",
       {{B, C, W}},
       {{"output_size", L}}},
      {"upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d "
       "_upsample_bilinear2d_aa _upsample_bicubic2d_aa upsample_nearest2d.vec "
       "_upsample_nearest_exact2d.vec upsample_bilinear2d.vec upsample_bicubic2d.vec "
       "_upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec",
       {{B, C, H, W}},
       {{"output_size", {L, 2 * W - 1}}}},
      {"upsample_nearest3d _upsample_nearest_exact3d upsample_trilinear3d "
       "upsample_nearest3d.vec _upsample_nearest_exact3d.vec upsample_trilinear3d.vec",
       {{B, 2, D, H, W}},
       {{"output_size", {L, 3, W}}}},
      {"upsample_nearest1d.vec _upsample_nearest_exact1d.vec upsample_linear1d.vec",
       {{B, C, W}},
       {{"scale_factors", real(1.5)}}},
      {"upsample_nearest2d.vec _upsample_nearest_exact2d.vec upsample_bilinear2d.vec "
       "upsample_bicubic2d.vec _upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec",
       {{B, C, H, W}},
       {{"scale_factors", {real(2), real(0.7)}}}},
      {"upsample_nearest3d.vec _upsample_nearest_exact3d.vec upsample_trilinear3d.vec",
       {{B, 2, D, H, W}},
       {{"scale_factors", {real(1), real(0.5), L * real(0.6)}}}},
      {"pixel_shuffle", {{B, 4 * C, H, W}}, {{"upscale_factor", 2}}},
      {"pixel_unshuffle", {{B, C, H, 2 * W}}, {{"downscale_factor", 2}}, kGuards},
      {"grid_sampler grid_sampler_2d", {{B, C, H, W}, {B, D, L, 2}}},
      {"grid_sampler grid_sampler_3d", {{B, C, 2, H, W}, {B, D, L, 2, 3}}},
      {"im2col",
       {{B, C, H, W}},
       {{"kernel_size", {3, 2}}, {"dilation", {1, 2}}, {"padding", {1, 0}}, {"stride", {2, 1}}}},
  };
}

Cases normalization_and_product_cases() {
  return {
      {"group_norm", {{B, 2 * C, H, W}, {2 * C}, {2 * C}}, {{"num_groups", 2}}},
      {"group_norm", {{B, C, H, W}}, {{"num_groups", 2}}, kGuards},
      {"batch_norm instance_norm", {{B, C, H, W}, {D}, {D}, {C}, {C}}, {}, kGuards},
      {"layer_norm rms_norm", {{B, L, H, W}, {H, W}}, {{"normalized_shape", {H, W}}}},
      {"layer_norm rms_norm", {{B, L, C}}, {{"normalized_shape", 4}}, kGuards},
      {"softmax.int log_softmax.int _softmax _log_softmax _safe_softmax special_softmax",
       {{B, L, C}},
       {{"dim", -1}}},
      {"_weight_norm", {{C, H, W}, {C, 1, 1}}},
      {"scaled_dot_product_attention",
       {{B, H, L, C}, {B, H, W, C}, {B, H, W, D}, mask({B, 1, L, W})}},
      {"scaled_dot_product_attention", {{1, H, L, 4}, {B, H, W, 4}, {B, 1, W, 4}}},
      {"scaled_dot_product_attention",
       {{B, 2 * H, L, 4}, {B, H, W, 4}, {B, H, W, 4}},
       {{"enable_gqa", 1}}},
      {"scaled_dot_product_attention", {{B, L, 4}, {C, W, 4}, {C, W, 4}}, {}, kGuards},
      {"matmul linalg_matmul", {{B, 1, H, C}, {D, C, W}}},
      {"matmul mv", {{H, C}, {C}}},
      {"matmul", {{C}, {B, C, W}}},
      {"matmul dot", {{C}, {D}}, {}, kGuards},
      {"matmul bmm", {{B, H, C}, {D, L, W}}, {}, kGuards},
      {"mm", {{H, C}, {C, W}}},
      {"addmm addmm_", {{H, W}, {H, C}, {C, W}}},
      {"baddbmm", {{1, W}, {B, H, C}, {B, C, W}}},
      {"baddbmm_", {{B, H, W}, {B, H, C}, {B, C, W}}},
      {"addmv", {{H}, {H, C}, {C}}},
      {"linear", {{B, L, C}, {D, C}, {D}}},
      {"linear", {{B, L, C}, {3}}, {}, kGuards},
      {"outer ger", {{H}, {W}}},
      {"einsum", {{B, H, C}, {B, W, C}}, {{"equation", "b i d, b j d -> b i j"}}},
      {"einsum", {{B, L, H}, {W}}, {{"equation", "...n,d->...nd"}}},
      {"einsum", {{B, H, C}, {D, 1, C, W}}, {{"equation", "...zk,...kA"}}},
      {"einsum", {{H, H}, {1, W}}, {{"equation", "ii,ij->ij"}}},
      {"einsum", {{H, C}, {D, W}}, {{"equation", "ik,kj"}}, kGuards},
  };
}

Cases view_cases() {
  return {
      {"view reshape _unsafe_view", {{B, C, H, W}}, {{"size", {B, -1, H * W}}, {"shape", {-1, C}}}},
      {"view reshape",
       {{B, H + 2, W + 1, 4}},
       {{"size", {2 * B, H + 2, -1}}, {"shape", {2, (H + 2) * (W + 1), -1}}}},
      {"view reshape",
       {{B, H, W}},
       {{"size", {B, floor_div(H, 2), 2, W}}, {"shape", {-1, 4}}},
       kGuards},
      {"view", {{B, 0, W}}, {{"size", {W, 0, H}}}},
      {"view_as reshape_as", {{B, H, W}, {B * W, H}}},
      {"ravel flatten.using_ints", {{B, H, W}}},
      {"flatten.using_ints", {{B, C, H, W}}, {{"start_dim", 1}, {"end_dim", -2}}},
      {"flatten.using_ints squeeze", {kScalar}},
      {"unflatten.int", {{B, 4 * C, W}}, {{"dim", -2}, {"sizes", {2, -1}}}},
      {"unflatten.int", {{B, L}}, {{"dim", 1}, {"sizes", {H, -1}}}, kGuards},
      {"squeeze squeeze_ squeeze.dim squeeze_.dim", {{B, H, 1}}, {{"dim", 1}}, kGuards},
      {"squeeze.dims squeeze_.dims", {{1, H + 1, W, 1}}, {{"dim", {0, 1, -1}}}},
      {"unsqueeze unsqueeze_", {{H, W}}, {{"dim", -2}}},
      {"permute", {{B, C, H, W}}, {{"dims", {0, -1, 1, 2}}}},
      {"transpose.int transpose_ swapdims swapaxes",
       {{B, H, W}},
       {{"dim0", 0}, {"dim1", -1}, {"axis0", 1}, {"axis1", 0}}},
      {"transpose.int", {{B, H, W}}, {{"dim0", mod(L, 3)}, {"dim1", 0}}, kGuards},
      {"mT mH adjoint", {{B, H, W}}},
      {"t t_ numpy_T matrix_H", {{H, W}}},
      {"movedim.int moveaxis.int", {{B, C, H, W}}, {{"source", 1}, {"destination", -1}}},
      {"movedim.intlist moveaxis.intlist",
       {{B, C, H, W}},
       {{"source", {0, -1}}, {"destination", {2, 0}}}},
      {"expand broadcast_to", {{1, H, W}}, {{"size", {B, C, -1, W}}}},
      {"expand", {{H, W}}, {{"size", {L, W}}}, kGuards},
      {"expand_as", {{H, 1}, {B, H, W}}},
      {"unfold", {{B, H, W}}, {{"dimension", 1}, {"size", 3}, {"step", 2}}},
      {"view_as_real real imag conj _conj resolve_conj", {complex({H, W})}},
      {"view_as_complex", {{B, H, 2}}},
      {"view.dtype", {{H, W}}, {{"dtype", kDouble}}, kGuards},
      {"as_strided", {{H, W}}, {{"size", {W, H}}, {"stride", {1, W}}}},
  };
}

Cases slicing_cases() {
  return {
      {"slice.Tensor", {{B, H, W}}, {{"dim", 1}, {"start", 0}, {"end", kOpenEnd}}},
      {"slice.Tensor", {{B, H, W}}, {{"dim", 1}, {"start", 2}, {"step", 2}}},
      {"slice.Tensor", {{B, H, W}}, {{"dim", -1}, {"start", -3}}},
      {"slice.Tensor", {{H, W}}, {{"start", -4}, {"end", -1}}},
      {"slice.Tensor", {{H, W}}, {{"start", -3}, {"end", 4}, {"step", L}}},
      {"slice.Tensor", {{H, W}}, {{"start", 1}, {"end", -2}}},
      {"slice.Tensor", {{H, W}}, {{"end", floor_div(H, 2) + 1}}},
      {"slice.Tensor", {{H, W}}, {{"start", D}, {"end", L}}},
      {"slice.Tensor", {{H, W}}, {{"start", D - 4}, {"end", L - 3}}, kGuards},
      {"slice.Tensor", {{4, W}}, {{"start", D - 4}, {"end", L - 3}}, kGuards},
      {"slice.Tensor",
       {{8, W}},
       {{"start", floor_div(8 - H, 2)}, {"end", floor_div(8 - H, 2) + H}},
       kGuards},
      {"narrow narrow_copy", {{B, H, W}}, {{"dim", 1}, {"start", -2}, {"length", L}}},
      {"select.int", {{B, H, W}}, {{"dim", 1}, {"index", -1}}},
      {"unbind.int", {{B, H, W}}, {{"dim", -2}}, kGuards},
      {"split.Tensor unsafe_split.Tensor", {{H, W}}, {{"split_size", L}}, kGuards},
      {"split.Tensor unsafe_split.Tensor chunk unsafe_chunk",
       {{3 * H, W}},
       {{"split_size", H}, {"chunks", 3}}},
      {"chunk split.Tensor", {{B, H - 1}}, {{"chunks", 4}, {"split_size", 2}, {"dim", 1}}, kGuards},
      {"split.sizes split_with_sizes unsafe_split_with_sizes",
       {{B, H + L}},
       {{"split_size", {L, H}}, {"split_sizes", {1, H + L - 1}}, {"dim", 1}}},
      {"split_with_sizes", {{B, H}}, {{"split_sizes", {L, 2}}, {"dim", 1}}, kGuards},
      {"tensor_split.sections", {{H, W}}, {{"sections", 3}}},
      {"tensor_split.indices", {{H, W}}, {{"indices", {2, L, -1}}}},
      {"index.Tensor _unsafe_index.Tensor", {{B, C, H, W}, kNone, indices({L, 1}), indices({D})}},
      {"index.Tensor", {{B, C, H, W}, kNone, indices({L}), kNone, indices({D, L})}},
      {"index.Tensor", {{B, C, H}, indices({L}), indices({D})}, {}, kGuards},
      {"index.Tensor", {{H, W}, mask({H})}, {}, kNoShapes},
      {"index_put index_put_ _index_put_impl_", {{H, W}, indices({L}), {L, W}}},
      {"index_put_", {{H, W}, mask({H, W}), kScalar}},
      {"index_select", {{B, H, W}, indices({L})}, {{"dim", 1}}},
      {"index_add index_add_ index_copy index_copy_ index_fill.int_Scalar "
       "index_fill_.int_Scalar",
       {{H, W}, indices({L}), {H, L}},
       {{"dim", 1}}},
      {"gather scatter.src scatter.value scatter_.src scatter_.value scatter_add scatter_add_",
       {{H, W}, indices({H, L}), {H, L}},
       {{"dim", 1}}},
      {"embedding", {{H, C}, indices({B, L})}},
      {"one_hot", {indices({B, L})}, {{"num_classes", C}}},
      {"one_hot", {indices({B, L})}, {}, kNoShapes},
      {"bucketize.Tensor", {{H, W}, {L}}},
  };
}

Cases joining_and_reduction_cases() {
  return {
      {"cat concat concatenate", {{B, C, W}, {B, D, W}, {B, 2, W}}, {{"dim", -2}}},
      {"cat", {{B, C, H}, {B, D, W}}, {{"dim", 1}}, kGuards},
      {"cat", {{0}, {B, C}, {0}, {B, D}}, {{"dim", 1}}},
      {"cat", {{H - 1}, {W}}, {{"dim", -1}}},
      {"stack", {{B, H}, {B, W}}, {{"dim", -1}}, kGuards},
      {"repeat tile", {{H, W}}, {{"repeats", {B, 1, 2}}, {"dims", L}}},
      {"tile", {{W}}, {{"dims", {2, L}}}},
      {"repeat_interleave.self_int", {{H, W}}, {{"repeats", L}}},
      {"repeat_interleave.self_int", {{H, W}}, {{"repeats", 2}, {"dim", -1}}},
      {"meshgrid meshgrid.indexing", {{D}, {H}, {W}}, {{"indexing", "xy"}}},
      {"broadcast_tensors", {{H, 1}, {B, 1, W}, kScalar}},
      {"roll flip", {{H, W}}, {{"shifts", L}, {"dims", 1}}},
      {"sum mean prod var std var_mean std_mean norm.Scalar norm.ScalarOpt_dtype max min "
       "median any all",
       {{H, W}}},
      {"sum.dim_IntList nansum mean.dim logsumexp var.dim var.correction std.dim "
       "std.correction var_mean.dim var_mean.correction std_mean.dim std_mean.correction "
       "norm.ScalarOpt_dim norm.ScalarOpt_dim_dtype linalg_norm linalg_vector_norm "
       "frobenius_norm.dim amax amin any.dims all.dims count_nonzero.dim_IntList",
       {{B, C + 1, H, W}},
       {{"dim", {1, -1}}}},
      {"sum.dim_IntList mean.dim prod.dim_int aminmax max.dim min.dim median.dim argmax argmin "
       "any.dim all.dim count_nonzero",
       {{B, H, W}},
       {{"dim", -2}, {"keepdim", 1}}},
      {"sum.dim_IntList mean.dim var.correction linalg_norm linalg_vector_norm amax aminmax "
       "argmax any.dims",
       {{H + 1, W}},
       {{"keepdim", 1}}},
      {"sum.dim_IntList amax any.dims all.dims count_nonzero.dim_IntList",
       {{H, W}},
       {{"dim", kEmptyList}}},
      {"topk", {{B, H, W}}, {{"k", L}, {"dim", 1}}},
      {"cumsum cumsum_ cumprod cummax cummin sort sort.stable argsort argsort.stable",
       {{H, W}},
       {{"dim", 1}}},
  };
}

Cases pointwise_and_factory_cases() {
  return {
      {"add.Tensor mul_.Tensor copy_", {{B, H}, {C, W}}, {}, kGuards},
      {"add.Tensor", {{H, 1}, {B, 1, W}}},
      {"add.Tensor", {{H - 1}, {W - 1}}, {}, kGuards},
      {"where.self where.ScalarSelf where.ScalarOther where.Scalar",
       {mask({H, 1}), {B, 1, W}, {W}}},
      {"where", {mask({H, W})}, {}, kNoShapes},
      {"masked_fill.Scalar masked_fill.Tensor", {{H, 1}, mask({B, 1, W}), kScalar}},
      {"masked_fill_.Scalar masked_fill_.Tensor", {{H, W}, mask({H, 1}), kScalar}},
      {"fill_.Tensor type_as to.other", {{H, W}, kScalar}},
      {"type_as to.other", {{H, W}, indices({L})}},
      {"prelu", {{B, C, W}, {C}}},
      {"glu", {{H, W}}, {}, kGuards},
      {"fft_fft fft_ifft", {{B, H, W}}, {{"n", L}, {"dim", 1}}},
      {"fft_fft2 fft_ifft2 fft_fftn fft_ifftn", {{B, H, W}}, {{"s", {L, -1}}}},
      {"fft_fftn fft_fftshift fft_ifftshift", {{B, H, W}}, {{"dim", {0, 2}}}},
      {"fft_rfft", {{H, W}}, {}, kNoShapes},
      {"add.out", {{H, W}, {H, W}, {H, W}}, {}, kNoShapes},
      {"empty.memory_format zeros ones full new_empty new_zeros new_ones new_full rand "
       "rand.generator randn randn.generator randint randint.generator randint.low "
       "randint.low_generator normal.float_float empty_strided new_empty_strided",
       {{L}},
       {{"size", {H, 2 * W}}, {"stride", {2 * W, 1}}, {"low", 0}}},
      {"randint_like.low_dtype", {{H, W}}, {{"low", 0}}},
      {"scalar_tensor", {}, {{"s", H}}},
      {"arange arange.start arange.start_step", {}, {{"start", D}, {"end", H + W}, {"step", 2}}},
      {"arange.start_step", {}, {{"start", H}, {"end", -1}, {"step", -L}}},
      {"arange.start_step", {}, {{"start", real(0)}, {"end", H}, {"step", real(2)}}},
      {"arange arange.start_step",
       {},
       {{"start", real(0.1)}, {"end", H * real(0.7)}, {"step", real(0.3)}}},
      {"linspace logspace", {}, {{"steps", L}}},
      {"eye eye.m randperm randperm.generator", {}, {{"n", H}, {"m", W}}},
  };
}

}  // namespace

Cases cases() {
  Cases all;
  for (const auto family : {convolution_cases, pooling_cases, padding_and_resampling_cases,
                            normalization_and_product_cases, view_cases, slicing_cases,
                            joining_and_reduction_cases, pointwise_and_factory_cases}) {
    for (Case& one : family()) all.push_back(std::move(one));
  }
  return all;
}

Case pointwise_case(const std::string& name, Holds holds) {
  const bool in_place =
      name.starts_with("__") ? name[2] == 'i' : name.substr(0, name.find('.')).ends_with('_');
  const TensorSpec first(holds, {in_place ? B : 1, H, in_place ? W : 1});
  return {name, {first, {holds, {B, 1, 1}}, {holds, {W}}}, {{"min", 0}}};
}

}  // namespace polytrace::rules::testing
