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
  bool wants_digest = false;
};

// Of the values in PyTorch's order, so that ranks can tell whether they split the same weight.
std::string digest_of(const at::Tensor& whole);

// Returns, for each target that wants it, the digest of the whole weight in the target's type.
std::vector<std::string> load(std::span<const Target> targets, const std::filesystem::path& path);

}  // namespace polytrace::checkpoint
