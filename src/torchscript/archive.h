// Opens TorchScript files, and reads and writes the list of specializations inside one.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <filesystem>
#include <string>
#include <vector>

#include "torchscript/manifest.h"

namespace polytrace::torchscript {

// As text for a string in the code, which a module keeps however it is saved.
std::string encode_manifest(const std::vector<Listing>& listings);
// Any TorchScript file. Throws std::runtime_error with a message for the user.
torch::jit::Module open_module(const std::filesystem::path& path,
                               std::optional<c10::Device> device = std::nullopt);

}  // namespace polytrace::torchscript
