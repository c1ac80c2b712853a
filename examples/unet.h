// A compact text-conditioned UNet of three levels, with the branch that breaks a plain trace.
#pragma once

#include "examples/blocks.h"

namespace example {

struct UNetImpl : nn::Module {
  static constexpr int64_t kLatentChannels = 4;
  static constexpr int64_t kTextChannels = 24;

  UNetImpl();
  // `latent` is [batch, 4, height, width], `timestep` has one element, `text` is [batch, tokens,
  // 24].
  Tensor forward(const Tensor& latent, const Tensor& timestep, const Tensor& text);
  Tensor embed_time(const Tensor& timestep);

  nn::Linear time_in{nullptr}, time_out{nullptr};
  nn::Conv2d conv_in{nullptr}, conv_out{nullptr};
  nn::ModuleList down_resnets{nullptr}, downsamplers{nullptr};
  nn::ModuleList upsamplers{nullptr}, up_resnets{nullptr};
  Resnet mid_resnet{nullptr};
  Attention self_attention{nullptr}, cross_attention{nullptr};
  nn::GroupNorm conv_norm_out{nullptr};
};
TORCH_MODULE(UNet);

}  // namespace example
