// Denoises and decodes latents of several sizes, then prints what polytrace made of the calls.
#include <polytrace/polytrace.h>

#include <iostream>

#include "examples/autoencoder.h"
#include "examples/unet.h"

int main() {
  const at::NoGradGuard no_grad;
  at::manual_seed(0);
  example::UNet unet;
  example::Autoencoder autoencoder;
  const auto predict_noise = polytrace::wrap(unet);
  const auto decode = polytrace::wrap(autoencoder, &example::AutoencoderImpl::decode);

  const auto generate = [](const auto& predictor, const auto& decoder, at::Tensor latent,
                           const at::Tensor& text) {
    for (const int timestep : {750, 500, 250}) {
      latent = latent - 0.25 * predictor(latent, at::scalar_tensor(timestep), text);
    }
    return decoder(latent);
  };
  const auto plain_predictor = std::bind_front(&example::UNetImpl::forward, unet.ptr());
  const auto plain_decoder = std::bind_front(&example::AutoencoderImpl::decode, autoencoder.ptr());

  const at::Tensor text = at::randn({1, 7, example::UNetImpl::kTextChannels});
  for (const auto& [height, width] : {std::pair{16, 16}, {15, 17}, {24, 12}, {19, 21}}) {
    const at::Tensor latent = at::randn({1, example::UNetImpl::kLatentChannels, height, width});
    const at::Tensor image = generate(predict_noise, decode, latent, text);
    const at::Tensor expected = generate(plain_predictor, plain_decoder, latent, text);
    const auto error = (image - expected).abs().max().item<double>();
    std::cout << latent.sizes() << " -> " << image.sizes() << ", " << error << " from eager\n";
  }
  std::cout << '\n' << predict_noise.explain() << decode.explain();
}
