// The layers that the UNet and the autoencoder share, named and computed as in diffusers.
//
// They read sizes with `sym_size` and pass them to `*_symint` operators, so one recording serves
// many sizes. A plain `size()` would be right too, but would tie each recording to one size.
#pragma once

#include <torch/nn/module.h>
#include <torch/nn/modules/container/modulelist.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <cstdint>
#include <optional>
#include <vector>

namespace example {

namespace nn = torch::nn;
using at::Tensor;

// Keeps the height and width.
nn::Conv2d convolution(int64_t in, int64_t out, int64_t kernel = 3);
nn::GroupNorm normalization(int64_t groups, int64_t channels);

struct ResnetImpl : nn::Module {
  ResnetImpl(int64_t in, int64_t out, int64_t groups, int64_t time_channels = 0);
  Tensor forward(const Tensor& x, const Tensor& time = {});

  nn::GroupNorm norm1{nullptr}, norm2{nullptr};
  nn::Conv2d conv1{nullptr}, conv2{nullptr}, conv_shortcut{nullptr};
  nn::Linear time_emb_proj{nullptr};
};
TORCH_MODULE(Resnet);

// From each pixel to the rows of `context`, or without one to the other pixels.
struct AttentionImpl : nn::Module {
  AttentionImpl(int64_t channels, int64_t context_channels, int64_t heads, int64_t groups);
  Tensor forward(const Tensor& x, const Tensor& context = {});

  int64_t heads, head_channels;
  nn::GroupNorm group_norm{nullptr};
  nn::Linear to_q{nullptr}, to_k{nullptr}, to_v{nullptr};
  nn::ModuleList to_out{nullptr};
};
TORCH_MODULE(Attention);

// Padding both sides rounds an odd side up, and padding the right and bottom rounds it down.
enum class Padding : uint8_t { BothSides, OneSide };

struct DownsampleImpl : nn::Module {
  DownsampleImpl(int64_t channels, Padding padding);
  Tensor forward(const Tensor& x);

  Padding padding;
  nn::Conv2d conv{nullptr};
};
TORCH_MODULE(Downsample);

struct UpsampleImpl : nn::Module {
  explicit UpsampleImpl(int64_t channels);
  // Doubles each side, unless a height and width are given.
  Tensor forward(const Tensor& x, at::OptionalSymIntArrayRef size = std::nullopt);

  nn::Conv2d conv{nullptr};
};
TORCH_MODULE(Upsample);

}  // namespace example
