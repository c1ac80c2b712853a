#include "examples/unet.h"

#include <array>
#include <cmath>

namespace example {
namespace {

constexpr std::array<int64_t, 3> kWidths{16, 32, 32};
constexpr size_t kHalvings = kWidths.size() - 1;
constexpr int64_t kGroups = 8;
constexpr int64_t kHeads = 2;
constexpr int64_t kFrequencies = 8;
constexpr int64_t kTimeChannels = 64;

}  // namespace

UNetImpl::UNetImpl()
    : time_in(register_module("time_in", nn::Linear(2 * kFrequencies, kTimeChannels))),
      time_out(register_module("time_out", nn::Linear(kTimeChannels, kTimeChannels))),
      conv_in(register_module("conv_in", convolution(kLatentChannels, kWidths.front()))),
      conv_out(register_module("conv_out", convolution(kWidths.front(), kLatentChannels))),
      down_resnets(register_module("down_resnets", nn::ModuleList())),
      downsamplers(register_module("downsamplers", nn::ModuleList())),
      upsamplers(register_module("upsamplers", nn::ModuleList())),
      up_resnets(register_module("up_resnets", nn::ModuleList())),
      conv_norm_out(register_module("conv_norm_out", normalization(kGroups, kWidths.front()))) {
  int64_t channels = kWidths.front();
  for (size_t level = 0; level < kHalvings; ++level) {
    const int64_t width = kWidths[level];
    const int64_t below = kWidths[level + 1];
    down_resnets->push_back(Resnet(channels, width, kGroups, kTimeChannels));
    downsamplers->push_back(Downsample(width, Padding::BothSides));
    upsamplers->push_back(Upsample(below));
    up_resnets->push_back(Resnet(below + width, width, kGroups, kTimeChannels));
    channels = width;
  }
  const int64_t bottom = kWidths.back();
  mid_resnet = register_module("mid_resnet", Resnet(channels, bottom, kGroups, kTimeChannels));
  self_attention = register_module("self_attention", Attention(bottom, bottom, kHeads, kGroups));
  cross_attention =
      register_module("cross_attention", Attention(bottom, kTextChannels, kHeads, kGroups));
}

Tensor UNetImpl::embed_time(const Tensor& timestep) {
  const Tensor steps = at::arange(kFrequencies, time_in->weight.options());
  const Tensor angles =
      timestep.reshape({1, 1}) * at::exp(steps * (-std::log(10000.0) / kFrequencies));
  return time_out(at::silu(time_in(at::cat({angles.cos(), angles.sin()}, 1))));
}

Tensor UNetImpl::forward(const Tensor& latent, const Tensor& timestep, const Tensor& text) {
  // Halving rounds up, so doubling restores only a side that stays even all the way down.
  constexpr int64_t kFactor = 1 << kHalvings;
  const bool divisible = latent.sym_size(2) % kFactor == 0 && latent.sym_size(3) % kFactor == 0;

  const Tensor time = embed_time(timestep);
  Tensor hidden = conv_in(latent);
  std::array<Tensor, kHalvings> skips;
  for (size_t level = 0; level < kHalvings; ++level) {
    skips[level] = down_resnets->at<ResnetImpl>(level).forward(hidden, time);
    hidden = downsamplers->at<DownsampleImpl>(level).forward(skips[level]);
  }
  hidden =
      cross_attention->forward(self_attention->forward(mid_resnet->forward(hidden, time)), text);
  for (size_t level = kHalvings; level-- > 0;) {
    const Tensor& skip = skips[level];
    auto& upsample = upsamplers->at<UpsampleImpl>(level);
    hidden =
        divisible ? upsample.forward(hidden) : upsample.forward(hidden, skip.sym_sizes().slice(2));
    hidden = up_resnets->at<ResnetImpl>(level).forward(at::cat({hidden, skip}, 1), time);
  }
  return conv_out(at::silu(conv_norm_out(hidden)));
}

}  // namespace example
