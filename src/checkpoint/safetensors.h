// Reads safetensors files:
//
//   file   = length:u64le header data
//   header = JSON {name: {"dtype": text, "shape": [size...], "data_offsets": [begin, end]}, ...},
//            with an optional "__metadata__"
//   data   = every tensor's bytes, row-major and little-endian, without gaps or overlaps
#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/input_file.h"

namespace polytrace::checkpoint {

struct StoredTensor {
  std::string name;
  std::string type_name;
  std::optional<c10::ScalarType> type;  // unset for one that cannot be read
  std::vector<int64_t> sizes;
  uint64_t begin = 0, end = 0;
};

class SafetensorsFile {
 public:
  // Checks the whole header against the file's size, and reads no tensor.
  explicit SafetensorsFile(const std::filesystem::path& path);

  const std::vector<StoredTensor>& tensors() const { return tensors_; }
  at::Tensor read(const StoredTensor& stored);

 private:
  void read_header();

  InputFile file_;
  uint64_t data_start_ = 0;
  std::vector<StoredTensor> tensors_;
};

}  // namespace polytrace::checkpoint
