// Fills a model's tensors from a checkpoint: all of them or none.
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace polytrace::checkpoint {

// Of `count` equal pieces along `axis`, number `index`.
struct Cut {
  int64_t axis, index, count;
};

struct Target {
  std::string name;
  at::Tensor tensor;
  std::vector<Cut> cuts;  // which lead from the whole weight to a sharded model's share
};

void load(std::span<const Target> targets, const std::filesystem::path& path);

}  // namespace polytrace::checkpoint
