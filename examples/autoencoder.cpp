#include "examples/autoencoder.h"

#include <algorithm>

namespace example {

LevelImpl::LevelImpl(int64_t in, int64_t out, int64_t layers, int64_t groups,
                     std::optional<Direction> step)
    : resnets(register_module("resnets", nn::ModuleList())) {
  for (int64_t layer = 0; layer < layers; ++layer) {
    resnets->push_back(Resnet(layer == 0 ? in : out, out, groups));
  }
  if (step == Direction::Down) {
    downsample = Downsample(out, Padding::OneSide);
    register_module("downsamplers", nn::ModuleList(downsample));
  } else if (step == Direction::Up) {
    upsample = Upsample(out);
    register_module("upsamplers", nn::ModuleList(upsample));
  }
}

Tensor LevelImpl::forward(Tensor x) {
  for (const auto& resnet : *resnets) x = resnet->as<Resnet>()->forward(x);
  if (downsample) return downsample->forward(x);
  return upsample ? upsample->forward(x) : x;
}

MidBlockImpl::MidBlockImpl(int64_t channels, int64_t groups)
    : attentions(register_module("attentions", nn::ModuleList())),
      resnets(register_module("resnets", nn::ModuleList())) {
  attentions->push_back(Attention(channels, channels, /*heads=*/1, groups));
  resnets->push_back(Resnet(channels, channels, groups));
  resnets->push_back(Resnet(channels, channels, groups));
}

Tensor MidBlockImpl::forward(const Tensor& x) {
  const Tensor hidden = resnets->at<ResnetImpl>(0).forward(x);
  return resnets->at<ResnetImpl>(1).forward(attentions->at<AttentionImpl>(0).forward(hidden));
}

CoderImpl::CoderImpl(const AutoencoderConfig& config, Direction direction) : direction(direction) {
  const bool encodes = direction == Direction::Down;
  const int64_t groups = config.norm_num_groups;
  const int64_t layers = config.layers_per_block + (encodes ? 0 : 1);
  const int64_t in = encodes ? config.image_channels : config.latent_channels;
  const int64_t out = encodes ? 2 * config.latent_channels : config.image_channels;
  std::vector<int64_t> widths = config.block_out_channels;
  if (!encodes) std::ranges::reverse(widths);

  conv_in = register_module("conv_in", convolution(in, widths.front()));
  levels = register_module(encodes ? "down_blocks" : "up_blocks", nn::ModuleList());
  for (size_t i = 0; i < widths.size(); ++i) {
    const auto step = i + 1 < widths.size() ? std::optional(direction) : std::nullopt;
    levels->push_back(Level(widths[i == 0 ? 0 : i - 1], widths[i], layers, groups, step));
  }
  mid_block = register_module("mid_block", MidBlock(config.block_out_channels.back(), groups));
  conv_norm_out = register_module("conv_norm_out", normalization(groups, widths.back()));
  conv_out = register_module("conv_out", convolution(widths.back(), out));
}

Tensor CoderImpl::forward(const Tensor& x) {
  Tensor hidden = conv_in(x);
  if (direction == Direction::Up) hidden = mid_block(hidden);
  for (const auto& level : *levels) hidden = level->as<Level>()->forward(hidden);
  if (direction == Direction::Down) hidden = mid_block(hidden);
  return conv_out(at::silu(conv_norm_out(hidden)));
}

AutoencoderImpl::AutoencoderImpl(const AutoencoderConfig& config)
    : encoder(register_module("encoder", Coder(config, Direction::Down))),
      decoder(register_module("decoder", Coder(config, Direction::Up))) {
  const int64_t channels = config.latent_channels;
  quant_conv = register_module("quant_conv", convolution(2 * channels, 2 * channels, 1));
  post_quant_conv = register_module("post_quant_conv", convolution(channels, channels, 1));
}

std::tuple<Tensor, Tensor> AutoencoderImpl::encode(const Tensor& image) {
  const std::vector<Tensor> moments = quant_conv(encoder(image)).chunk(2, 1);
  return {moments[0], moments[1].clamp(-30.0, 20.0)};
}

Tensor AutoencoderImpl::decode(const Tensor& latent) { return decoder(post_quant_conv(latent)); }

}  // namespace example
