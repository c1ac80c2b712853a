// A cache folder for each test.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>

#include "samples.h"
#include "store/folder.h"
#include "store/store.h"

namespace polytrace::store::testing {

namespace fs = std::filesystem;

inline bool finds(Store& store, int64_t rows, const std::string& model = "Net.forward") {
  return store.find(model, "2.16.0", sample_graph(rows), std::vector<int64_t>{rows, 8}).has_value();
}

inline std::string read_file(const fs::path& path) {
  std::ifstream in(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(in), {}};
}

inline void write_file(const fs::path& path, std::string_view bytes) {
  std::ofstream(path, std::ios::binary) << bytes;
}

// What `action` logs.
std::string warnings_of(const auto& action) {
  ::testing::internal::CaptureStderr();
  action();
  return ::testing::internal::GetCapturedStderr();
}

MATCHER_P(IsOneWarning, cause, "") {
  return std::ranges::count(arg, '\n') == 1 && arg.find(cause) != std::string::npos;
}

class InFolder : public ::testing::Test {
 protected:
  ~InFolder() override { fs::remove_all(root); }

  static fs::path make_root() {
    std::string pattern = fs::temp_directory_path() / "polytrace-XXXXXX";
    if (mkdtemp(pattern.data()) == nullptr) throw std::runtime_error("no temporary folder");
    return pattern;
  }

  fs::path file_of(const graph::Specialization& saved, uint32_t format = kFormat) const {
    const uint64_t key = key_of(saved.model, saved.torch_version, *saved.graph, format);
    return folder / FileName{key, id_of(saved), format}.text();
  }

  std::vector<fs::path> files() const { return {fs::directory_iterator(folder), {}}; }

  uint64_t bytes_on_disk() const { return total_size(Folder::create(folder).entries()); }

  const fs::path root = make_root();
  const fs::path folder = root / "cache";
  const uint64_t entry_size = encode(sample(1000)).size();
  Store store{folder, kDefaultSizeLimit};
};

}  // namespace polytrace::store::testing
