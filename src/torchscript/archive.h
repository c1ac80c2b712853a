// Opens TorchScript files, and reads and writes the list of specializations inside an export.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <filesystem>
#include <string>
#include <vector>

#include "torchscript/manifest.h"

namespace polytrace::torchscript {

inline constexpr const char* kManifestName = "polytrace";

std::string encode_manifest(const std::vector<Listing>& listings);
// Any TorchScript file. Throws std::runtime_error with a message for the user.
torch::jit::Module open_module(const std::filesystem::path& path,
                               std::optional<c10::Device> device = std::nullopt);

}  // namespace polytrace::torchscript
