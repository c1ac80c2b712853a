// diffusers' AutoencoderKL in libtorch, with the same parameter names and arithmetic.
#pragma once

#include <tuple>
#include <vector>

#include "examples/blocks.h"

namespace example {

struct AutoencoderConfig {
  std::vector<int64_t> block_out_channels{8, 16, 32, 32};
  int64_t layers_per_block = 2;
  int64_t norm_num_groups = 4;
  int64_t image_channels = 3;
  int64_t latent_channels = 4;
};

enum class Direction : uint8_t { Down, Up };

// Resnets at one resolution, then the step to the next one, if there is one.
struct LevelImpl : nn::Module {
  LevelImpl(int64_t in, int64_t out, int64_t layers, int64_t groups, std::optional<Direction> step);
  Tensor forward(Tensor x);

  nn::ModuleList resnets{nullptr};
  Downsample downsample{nullptr};
  Upsample upsample{nullptr};
};
TORCH_MODULE(Level);

struct MidBlockImpl : nn::Module {
  MidBlockImpl(int64_t channels, int64_t groups);
  Tensor forward(const Tensor& x);

  nn::ModuleList attentions{nullptr}, resnets{nullptr};
};
TORCH_MODULE(MidBlock);

// The encoder (Down) or the decoder (Up).
struct CoderImpl : nn::Module {
  CoderImpl(const AutoencoderConfig& config, Direction direction);
  Tensor forward(const Tensor& x);

  Direction direction;
  nn::Conv2d conv_in{nullptr}, conv_out{nullptr};
  nn::ModuleList levels{nullptr};
  MidBlock mid_block{nullptr};
  nn::GroupNorm conv_norm_out{nullptr};
};
TORCH_MODULE(Coder);

struct AutoencoderImpl : nn::Module {
  explicit AutoencoderImpl(const AutoencoderConfig& config = {});
  // The mean and the log-variance of the latent.
  std::tuple<Tensor, Tensor> encode(const Tensor& image);
  Tensor decode(const Tensor& latent);

  Coder encoder{nullptr}, decoder{nullptr};
  nn::Conv2d quant_conv{nullptr}, post_quant_conv{nullptr};
};
TORCH_MODULE(Autoencoder);

}  // namespace example
