// What an export or a saved guarded trace says about itself.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "graph/specialization.h"

namespace polytrace::torchscript {

struct Listing {
  std::string method;
  graph::Specialization specialization;       // its graph may have nothing but the inputs
  std::vector<std::vector<int64_t>> only_at;  // if its guards were contradicted
};

// Reads no weights. Throws std::runtime_error with a message for the user.
std::vector<Listing> read_manifest(const std::filesystem::path& path);

}  // namespace polytrace::torchscript
