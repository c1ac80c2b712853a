// A regular file that is read in pieces. Failures are std::filesystem::filesystem_error.
#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>

namespace polytrace::checkpoint {

class InputFile {
 public:
  explicit InputFile(std::filesystem::path path);

  uint64_t size() const { return size_; }
  void read(uint64_t offset, uint64_t count, void* into);

 private:
  [[noreturn]] void fail(std::error_code error) const;

  std::filesystem::path path_;
  std::ifstream stream_;
  uint64_t size_ = 0;
};

}  // namespace polytrace::checkpoint
