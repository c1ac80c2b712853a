// polytrace::load_weights: fills an autoencoder from a safetensors file in any common layout.
//
//   polytrace::load_weights(*autoencoder, "ae.safetensors");
#pragma once

#include <filesystem>

namespace torch::nn {
class Module;
}

namespace polytrace {

// The file may use diffusers' names, the original ones of Stable Diffusion and FLUX, or Flax's, and
// the module diffusers' or the original ones. Parameters and buffers keep their types and devices.
//
// Throws std::system_error if the file cannot be read, and std::invalid_argument if it is damaged
// or does not fit. The module is then untouched.
void load_weights(torch::nn::Module& module, const std::filesystem::path& path);

}  // namespace polytrace
