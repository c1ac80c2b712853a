// polytrace::load_weights: fills an autoencoder from safetensors files in any common layout.
//
//   polytrace::load_weights(*autoencoder, "ae.safetensors");
#pragma once

#include <filesystem>

namespace torch::nn {
class Module;
}

namespace polytrace {

// `path` is a safetensors file, a sharded checkpoint's index or one of its shards, or a model's
// folder. The file may use diffusers' names, the original ones of Stable Diffusion and FLUX, or
// Flax's, and the module diffusers' or the original ones. Parameters and buffers keep their types
// and devices.
//
// Throws std::system_error if a file cannot be read, and std::invalid_argument if it is damaged,
// does not fit, or holds a value that the module's type cannot. The module is then untouched.
void load_weights(torch::nn::Module& module, const std::filesystem::path& path);

}  // namespace polytrace
