#include "examples/blocks.h"

namespace example {

nn::Conv2d convolution(int64_t in, int64_t out, int64_t kernel) {
  return nn::Conv2d(nn::Conv2dOptions(in, out, kernel).padding(kernel / 2));
}

nn::GroupNorm normalization(int64_t groups, int64_t channels) {
  return nn::GroupNorm(nn::GroupNormOptions(groups, channels).eps(1e-6));
}

ResnetImpl::ResnetImpl(int64_t in, int64_t out, int64_t groups, int64_t time_channels)
    : norm1(register_module("norm1", normalization(groups, in))),
      norm2(register_module("norm2", normalization(groups, out))),
      conv1(register_module("conv1", convolution(in, out))),
      conv2(register_module("conv2", convolution(out, out))) {
  if (in != out) conv_shortcut = register_module("conv_shortcut", convolution(in, out, 1));
  if (time_channels > 0) {
    time_emb_proj = register_module("time_emb_proj", nn::Linear(time_channels, out));
  }
}

Tensor ResnetImpl::forward(const Tensor& x, const Tensor& time) {
  Tensor hidden = conv1(at::silu(norm1(x)));
  if (time_emb_proj) hidden = hidden + time_emb_proj(at::silu(time)).unsqueeze(2).unsqueeze(3);
  hidden = conv2(at::silu(norm2(hidden)));
  return (conv_shortcut ? conv_shortcut(x) : x) + hidden;
}

AttentionImpl::AttentionImpl(int64_t channels, int64_t context_channels, int64_t heads,
                             int64_t groups)
    : heads(heads),
      head_channels(channels / heads),
      group_norm(register_module("group_norm", normalization(groups, channels))),
      to_q(register_module("to_q", nn::Linear(channels, channels))),
      to_k(register_module("to_k", nn::Linear(context_channels, channels))),
      to_v(register_module("to_v", nn::Linear(context_channels, channels))),
      to_out(register_module("to_out", nn::ModuleList(nn::Linear(channels, channels)))) {}

Tensor AttentionImpl::forward(const Tensor& x, const Tensor& context) {
  const auto split_heads = [&](const Tensor& rows) {
    return rows.view_symint({rows.sym_size(0), rows.sym_size(1), heads, head_channels})
        .transpose(1, 2);
  };
  const Tensor pixels = group_norm(x).flatten(2).transpose(1, 2);
  const Tensor& source = context.defined() ? context : pixels;
  const Tensor query = split_heads(to_q(pixels));
  const Tensor key = split_heads(to_k(source));
  const Tensor value = split_heads(to_v(source));
  const Tensor mixed =
      at::scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2);
  return to_out->at<nn::LinearImpl>(0).forward(mixed).transpose(1, 2).reshape_symint(
             x.sym_sizes()) +
         x;
}

DownsampleImpl::DownsampleImpl(int64_t channels, Padding padding) : padding(padding) {
  const int64_t margin = padding == Padding::BothSides ? 1 : 0;
  conv = register_module(
      "conv", nn::Conv2d(nn::Conv2dOptions(channels, channels, 3).stride(2).padding(margin)));
}

Tensor DownsampleImpl::forward(const Tensor& x) {
  return conv(padding == Padding::OneSide ? at::pad(x, {0, 1, 0, 1}) : x);
}

UpsampleImpl::UpsampleImpl(int64_t channels)
    : conv(register_module("conv", convolution(channels, channels))) {}

Tensor UpsampleImpl::forward(const Tensor& x, at::OptionalSymIntArrayRef size) {
  if (size) return conv(at::upsample_nearest2d_symint(x, size, std::nullopt));
  const std::vector<double> factors{2.0, 2.0};
  return conv(at::upsample_nearest2d_symint(x, std::nullopt, factors));
}

}  // namespace example
