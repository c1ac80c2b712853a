// The tensors of one safetensors file, or of all the shards that an index lists.
#pragma once

#include <filesystem>
#include <list>
#include <vector>

#include "checkpoint/safetensors.h"

namespace polytrace::checkpoint {

class Checkpoint {
 public:
  struct Item {
    SafetensorsFile* file;
    const StoredTensor* stored;
  };

  // Takes whatever `locate` does. Checks every header, and reads no tensor.
  explicit Checkpoint(const std::filesystem::path& path);
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;

  // The file or the index.
  const std::filesystem::path& path() const { return path_; }
  const std::vector<Item>& items() const { return items_; }

 private:
  std::filesystem::path path_;
  std::list<SafetensorsFile> files_;
  std::vector<Item> items_;
};

}  // namespace polytrace::checkpoint
