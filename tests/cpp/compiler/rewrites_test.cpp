// Each rewrite on a small program: what it leaves on each backend, and that the references agree.
#include <set>

#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "ir/print.h"
#include "passes/passes.h"
#include "replay/plan.h"
#include "tests/cpp/compiler/support.h"

namespace polytrace::testing {
namespace {

struct Case {
  std::string rewrite;
  Model model;
  std::string on_cpu;  // the operations that are left, without their namespaces
  std::string on_cuda = on_cpu;
};

std::vector<Case> cases() {
  const Tensor filters = at::randn({16, 16, 3, 3});
  const Tensor volume = at::randn({16, 16, 3, 3, 3});
  const Tensor matrix = at::randn({16, 16});
  const Tensor wide = at::randn({8, 64});
  const Tensor codes = matrix.mul(20).to(at::kChar);
  const Tensor scales = at::rand({16, 1});
  const Tensor row = at::randn({16});
  const auto conv = [=](const Tensor& x) { return at::conv2d(x, filters, row, 1, 1); };
  const auto norm = [=](const Tensor& x) { return at::group_norm(x, 4, row, row); };
  const auto unit = [](const Tensor& x) {
    return x / x.norm(2, -1, true).clamp_min(1e-12).expand_as(x);
  };
  const auto heads = [=](const Tensor& x) {
    return at::linear(x, matrix, row).view({1, -1, 2, 8});
  };
  return {
      {"remove_dead_code", [](const Tensor& x) { return x.to(at::kFloat).sin(); }, "sin"},
      {"make_functional", [](const Tensor& x) { return x.sin().relu_(); }, "sin relu"},
      {"drop_copies", [](const Tensor& x) { return (x / 1).sin(); }, "sin"},
      {"spell_silu", [](const Tensor& x) { return x * x.sigmoid(); }, "silu"},
      {"spell_linear", [=](const Tensor& x) { return x.matmul(matrix.t()) + row; }, "linear",
       "linear add"},
      {"spell_padding", [](const Tensor& x) { return at::pad(x, {1, 2}); }, "constant_pad_nd"},
      {"merge_projections", [=](const Tensor& x) { return heads(x) * heads(x); },
       "cat cat linear split_with_sizes reshape reshape mul"},
      {"use_fp8", [=](const Tensor& x) { return at::linear(x, matrix); }, "fp8_linear"},
      {"recognize_linear", [=](const Tensor& x) { return at::linear(x, matrix); }, "linear"},
      {"recognize_convolution",
       [=](const Tensor& x) {
         return at::_convolution(x, filters, row, {1, 1}, {1, 1}, {1, 1}, false, {0, 0}, 1, false,
                                 false, true, true);
       },
       "conv2d"},
      {"recognize_convolution",
       [=](const Tensor& x) { return at::conv2d(x, filters.narrow(2, 0, 2), {}, 1, "same"); },
       "narrow conv2d"},
      {"recognize_group_norm",
       [=](const Tensor& x) {
         return get<0>(at::native_group_norm(x, row, {}, 1, 16, 256, 2, 0.1));
       },
       "group_norm"},
      {"recognize_layer_norm",
       [=](const Tensor& x) { return get<0>(at::native_layer_norm(x, {16}, row, {}, 0.1)); },
       "layer_norm"},
      {"recognize_attention",
       [](const Tensor& x) { return at::scaled_dot_product_attention(x, x, x); }, "attention",
       "scaled_dot_product_attention"},
      {"fuse_norm_silu", [=](const Tensor& x) { return at::silu(norm(x)); }, "group_norm"},
      {"fold_padding", [=](const Tensor& x) { return conv(at::pad(x, {0, 1, 2, 0})); }, "conv2d",
       "constant_pad_nd conv2d"},
      {"fold_upsample", [=](const Tensor& x) { return conv(at::upsample_nearest2d(x, {32, 32})); },
       "conv2d"},
      {"fold_upsample", [=](const Tensor& x) { return conv(at::upsample_nearest2d(x, {31, 32})); },
       "conv2d", "upsample_nearest2d conv2d"},
      {"fold_norm", [=](const Tensor& x) { return conv(at::silu(norm(x))); },
       "group_norm_affine conv2d", "group_norm conv2d"},
      {"fold_biases", [=](const Tensor& x) { return norm(conv(x)); }, "conv2d group_norm"},
      {"fuse_additions", [=](const Tensor& x) { return x + (row.view({1, -1, 1, 1}) + conv(x)); },
       "reshape conv2d"},
      {"fuse_add_layer_norm",
       [](const Tensor& x) {
         const Tensor sum = x + x.sin();
         return at::layer_norm(sum, {16}) * sum;
       },
       "sin add_layer_norm mul"},
      {"fuse_geglu",
       [](const Tensor& x) {
         const auto halves = x.split(8, -1);
         return at::gelu(halves[1]) * halves[0];
       },
       "geglu"},
      {"fold_earlier_frames",
       [=](const Tensor& x) {
         const Tensor frame = x.unsqueeze(2);
         const Tensor video = at::cat({frame.sin(), frame}, 2);
         return at::conv3d(at::pad(video, {1, 1, 0, 2, 1, 0}), volume, row) + frame;
       },
       "unsqueeze sin conv3d", "unsqueeze sin cat constant_pad_nd conv3d add"},
      {"join_pointwise",
       [=](const Tensor& x) { return at::gelu((at::rsub(x, 1) * row).square() + x, "tanh") / 3; },
       "pointwise"},
      {"fuse_epilogue", [=](const Tensor& x) { return at::gelu(at::linear(x, matrix)) * 2; },
       "linear", "linear pointwise"},
      {"use_int8", [=](const Tensor& x) { return at::linear(x.view({-1, 64}), wide); },
       "reshape linear"},
      {"spell_autocast",
       [=](const Tensor& x) {
         ir::Modes modes = ir::Modes::current();
         modes.autocast[0] = true;
         const ir::ModeScope autocast(modes);
         return at::linear(x, matrix).to(at::kFloat);
       },
       "autocast autocast linear to"},
      {"transpose_last", [=](const Tensor& x) { return x.matmul(codes.t().to(at::kFloat)); },
       "linear", "to linear"},
      {"widen_in_packer", [=](const Tensor& x) { return at::linear(x, codes * scales); }, "linear",
       "mul linear"},
      {"recognize_rms_norm", [=](const Tensor& x) { return at::rms_norm(x, {16}, row); },
       "rms_norm"},
      {"fuse_norm_weight",
       [=](const Tensor& x) { return row * (x * (x.square().mean(-1, true) + 0.1).rsqrt()); },
       "rms_norm"},
      {"fold_narrowing", [](const Tensor& x) { return at::rms_norm(x, {16}).to(at::kHalf).sin(); },
       "rms_norm sin"},
      {"recognize_normalize", unit, "normalize", "norm clamp_min expand_as div"},
      {"extend_normalize", [=](const Tensor& x) { return at::silu(unit(x) * 4 * row + 0); },
       "normalize", "norm clamp_min expand_as pointwise"},
      {"recognize_rotary",
       [=](const Tensor& x) {
         const auto halves = x.chunk(2, -1);
         return x * matrix + at::cat({-halves[1], halves[0]}, -1) * row;
       },
       "rotary"},
      {"stack_filled_sides",
       [](const Tensor& x) {
         const Tensor rows = at::empty_like(x);
         rows.slice(3, 8).copy_(x.slice(3, 0, 8).sin());
         rows.slice(3, 0, 8).copy_(x.slice(3, 8).cos());
         return rows;
       },
       "slice sin slice cos stack flatten"},
      {"fold_cat",
       [](const Tensor& x) {
         const Tensor keys = at::cat({x, x}, 2);
         return at::scaled_dot_product_attention(x, keys, at::cat({x, x}, 1).transpose(1, 2));
       },
       "transpose transpose attention",
       "cat cat transpose dense_rows dense_rows scaled_dot_product_attention"},
      {"reshape_for_view", [](const Tensor& x) { return x.sin().view({-1}).cos(); },
       "sin reshape cos"},
      {"keep_rows_dense",
       [](const Tensor& x) { return at::scaled_dot_product_attention(x.sin(), x, x, {}, 0, true); },
       "sin attention", "sin dense_rows scaled_dot_product_attention"},
  };
}

// Gives the names of the rewrites that fired.
std::set<std::string> check(const Case& one, const ops::Backend& backend, const std::string& left) {
  const Tensor x = at::randn({1, 16, 16, 16});
  const Precision precision = one.rewrite == "use_fp8"    ? Precision::Fp8
                              : one.rewrite == "use_int8" ? Precision::Int8
                                                          : Precision::Full;
  const bool rounds = precision != Precision::Full;
  ir::Program program = tape_of(one.model, x);
  std::set<std::string> fired;
  for (const std::string& counted :
       passes::optimize(program, {.precision = precision}, [&](c10::Device) { return &backend; })) {
    fired.insert(counted.substr(0, counted.find(' ')));
  }
  std::vector<std::string> names;
  for (ir::Node& node : program.nodes) {
    const std::string& name = node.op.operator_name().name;
    names.push_back(name.substr(name.rfind(':') + 1));
    node.kernel = nullptr;
  }
  EXPECT_EQ(c10::Join(" ", names), left) << ir::to_text(program);

  replay::Journal journal;
  const Tensor got = replay::Plan(program).run({{{x}, {}}, journal})[0].toTensor();
  const Tensor want = one.model(x);
  EXPECT_LT(((got - want).abs().max() / want.abs().max()).item<double>(), rounds ? 0.1 : 1e-5);
  EXPECT_EQ(got.strides(), want.strides());
  return fired;
}

TEST(Rewrites, EachLeavesAnEqualProgram) {
  at::manual_seed(0);
  const auto all = passes::rewrite_names();
  std::set<std::string> untested(all.begin(), all.end());
  for (const Case& one : cases()) {
    SCOPED_TRACE(one.rewrite);
    std::set<std::string> fired = check(one, cpu::backend(), one.on_cpu);
    fired.merge(check(one, cuda::backend(), one.on_cuda));
    EXPECT_TRUE(fired.contains(one.rewrite));
    untested.erase(one.rewrite);
  }
  // The Python tests have the ranks for the first two, and the operators' cases for the last.
  EXPECT_THAT(untested,
              ::testing::ElementsAre("compare_earlier", "recognize_gather", "use_kernel"));
}

}  // namespace
}  // namespace polytrace::testing
