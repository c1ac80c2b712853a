// The cache as the verbs see it: entries found by the ids and model names that people type.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "store/counter_file.h"
#include "store/folder.h"

namespace polytrace::cli {

struct Stored : store::Entry {
  store::File file;

  std::string id_text() const;
};

struct Unusable {
  store::File file;
  std::string cause;

  // A later release's entry is no damage.
  bool is_newer() const { return file.name.format > store::kFormat; }
};

struct Contents {
  std::vector<Stored> entries;  // the most recently used first
  std::vector<Unusable> unusable;
};

// Those that `typed` names whole, or else as their class, or else by any start. Throws if none.
std::set<std::string> models_named(const std::set<std::string>& models, const std::string& typed);

// `chosen` if it is not empty, else the default. Throws if the cache is off.
std::filesystem::path cache_folder(const std::string& chosen);

// Throws std::runtime_error, with a message for the user. A missing folder is an empty one.
class Catalog {
 public:
  explicit Catalog(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  std::vector<store::File> files() const;
  std::vector<store::File> temporaries(bool only_abandoned) const;
  // The graphs are checked if `part` is Whole, but never kept: they hold only their inputs.
  Contents read(store::Folder::Part part) const;
  // The heads of all entries, or of one model's. Notes on standard error what it cannot read.
  std::vector<Stored> heads(const std::optional<std::string>& model) const;
  // One id's files, in every format.
  std::vector<store::File> files_of(const std::string& id_prefix) const;
  Stored load(const std::string& id_prefix) const;
  bool remove(const store::File& file) const;

  std::vector<store::ProcessCounters> counters() const;
  // Those of the processes that have ended. Returns how many.
  size_t remove_counters() const;

 private:
  std::optional<Stored> read(const store::File& file, store::Folder::Part part) const;

  std::filesystem::path path_;
  std::optional<store::Folder> folder_;
};

}  // namespace polytrace::cli
