// A folder with one immutable file for each specialization, shared between processes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>

#include "graph/specialization.h"

namespace polytrace::store {

// POLYTRACE_CACHE_DIR, else the XDG cache folder. Empty if the cache is turned off.
std::optional<std::filesystem::path> default_folder();

// Safe from many threads. No method throws: a problem with the folder or an entry is a miss and
// one warning.
class Store {
 public:
  explicit Store(std::filesystem::path folder);

  // A stored specialization whose guards admit `sizes` and whose graph is `concrete` there.
  // Counts as a use of it.
  std::optional<graph::Specialization> find(const std::string& model,
                                            const std::string& torch_version,
                                            const graph::Graph& concrete,
                                            std::span<const int64_t> sizes);
  // Writes it if it is not there, counts as a use, and evicts down to the size limit.
  void save(const graph::Specialization& specialization);
};

}  // namespace polytrace::store
