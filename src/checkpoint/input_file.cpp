#include "checkpoint/input_file.h"

namespace polytrace::checkpoint {

InputFile::InputFile(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code error;
  size_ = std::filesystem::file_size(path_, error);
  if (error) fail(error);
  stream_.open(path_, std::ios::binary);
  if (!stream_) fail({errno, std::generic_category()});
}

void InputFile::read(uint64_t offset, uint64_t count, void* into) {
  stream_.seekg(static_cast<std::streamoff>(offset));
  if (!stream_.read(static_cast<char*>(into), static_cast<std::streamsize>(count))) {
    fail(std::make_error_code(std::errc::io_error));
  }
}

void InputFile::fail(std::error_code error) const {
  throw std::filesystem::filesystem_error("cannot read", path_, error);
}

}  // namespace polytrace::checkpoint
