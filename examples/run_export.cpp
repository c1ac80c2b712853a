// Runs an exported model with libtorch alone: nothing of polytrace is included or linked.
//
//   run_export FILE METHOD INPUTS RESULT
//
// INPUTS is what Python's `torch.save((latent, timestep, text), ...)` wrote, and RESULT is for
// `torch.load`.
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>
#include <iterator>

int main(int argc, char** argv) {
  if (argc != 5) {
    std::cerr << "usage: run_export FILE METHOD INPUTS RESULT\n";
    return 2;
  }
  try {
    const torch::jit::Module model = torch::jit::load(argv[1]);

    std::ifstream file(argv[3], std::ios::binary);
    if (!file) throw std::runtime_error(std::string("cannot read ") + argv[3]);
    const c10::IValue inputs = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});

    const c10::IValue result = model.get_method(argv[2])(inputs.toTupleRef().elements().vec());

    const std::vector<char> bytes = torch::jit::pickle_save(result);
    if (!std::ofstream(argv[4], std::ios::binary).write(bytes.data(), std::ssize(bytes)).flush()) {
      throw std::runtime_error(std::string("cannot write ") + argv[4]);
    }
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
