// Loads the example autoencoder from a checkpoint in any layout, and encodes and decodes an image.
//
//   round_trip CHECKPOINT IMAGE RESULT
//
// IMAGE is a tensor that Python's `torch.save` wrote. RESULT, for `torch.load`, holds the mean of
// the latent and the decoded image.
#include <polytrace/weights.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>

#include "examples/autoencoder.h"

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: round_trip CHECKPOINT IMAGE RESULT\n";
    return 2;
  }
  try {
    const at::NoGradGuard no_grad;
    example::Autoencoder autoencoder;
    polytrace::load_weights(*autoencoder, argv[1]);

    std::ifstream file(argv[2], std::ios::binary);
    if (!file) throw std::runtime_error(std::string("cannot read ") + argv[2]);
    const c10::IValue image = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
    const at::Tensor latent = std::get<0>(autoencoder->encode(image.toTensor()));

    const auto bytes = torch::jit::pickle_save(std::tuple(latent, autoencoder->decode(latent)));
    if (!std::ofstream(argv[3], std::ios::binary).write(bytes.data(), std::ssize(bytes)).flush()) {
      throw std::runtime_error(std::string("cannot write ") + argv[3]);
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
