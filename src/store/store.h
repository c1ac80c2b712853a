// A folder with one file for each specialization, shared between processes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "graph/specialization.h"
#include "store/settings.h"

namespace polytrace::store {

class Folder;
struct FileName;

// Safe from many threads. No method throws: a problem with the folder or an entry is a miss and
// one warning.
class Store {
 public:
  // Touches no file: the folder is made by the first save.
  explicit Store(const std::filesystem::path& folder, uint64_t limit = size_limit());

  const std::filesystem::path& folder() const { return path_; }

  // A stored specialization whose guards admit `sizes` and whose graph is `concrete` there.
  // Counts as a use of it.
  std::optional<graph::Specialization> find(const std::string& model,
                                            const std::string& torch_version,
                                            const graph::Graph& concrete,
                                            std::span<const int64_t> sizes);
  // The graph_name of a stored specialization that `fresh` is an alternative of. Silent, and no
  // use.
  std::optional<uint64_t> find_graph(const graph::Specialization& fresh);
  // Writes it if it is not there, or only in format 1 or with fewer precedents. Counts as a use,
  // and evicts down to the size limit.
  void save(const graph::Specialization& specialization);
  // Those of the model's few most recently used entries, the latest winning. No use of them, and
  // silent: `find` reports the problems.
  graph::Precedents precedents(const std::string& model, const std::string& torch_version);

 private:
  // Returns the bytes written.
  uint64_t write(const Folder& folder, const FileName& name,
                 const graph::Specialization& specialization) const;
  void evict(const Folder& folder, uint64_t written);
  void report(const std::exception& error) const;

  const std::filesystem::path path_;
  const uint64_t limit_;
  std::mutex mutex_;
  uint64_t allowance_ = 0;  // The bytes that may be written before the folder is measured again.
};

}  // namespace polytrace::store
