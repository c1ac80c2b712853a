#include "catalog.h"

#include <algorithm>
#include <iostream>
#include <set>

#include "graph/hasher.h"
#include "store/settings.h"
#include "text.h"

namespace polytrace::cli {
namespace {

using Part = store::Folder::Part;

std::string candidates(const std::set<std::string>& names) {
  constexpr size_t kMostNamed = 12;
  std::vector<std::string> named(names.begin(), names.end());
  if (named.size() > kMostNamed) {
    named.resize(kMostNamed);
    named.push_back("and " + std::to_string(names.size() - kMostNamed) + " more");
  }
  return join(named);
}

std::string choose_model(const std::vector<Stored>& entries, const std::string& typed) {
  std::set<std::string> models;
  for (const Stored& entry : entries) models.insert(entry.specialization.model);
  const std::set<std::string> fitting = models_named(models, typed);
  if (fitting.size() == 1) return *fitting.begin();
  throw std::runtime_error("the model '" + typed + "' is ambiguous: " + candidates(fitting));
}

std::optional<store::Folder> open_folder(const std::filesystem::path& path) {
  try {
    return store::Folder::open(path);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(path.string() + ": " + error.what());
  }
}

}  // namespace

std::string Stored::id_text() const { return graph::to_hex(id); }

std::set<std::string> models_named(const std::set<std::string>& models, const std::string& typed) {
  if (typed.empty()) throw std::runtime_error("the model's name is empty");
  if (models.contains(typed)) return {typed};
  const std::string wanted = lower(typed);
  for (const std::string& start : {wanted + '\0', wanted + '.', wanted}) {
    std::set<std::string> fitting;
    for (const std::string& model : models) {
      if ((lower(model) + '\0').starts_with(start)) fitting.insert(model);
    }
    if (!fitting.empty()) return fitting;
  }
  throw std::runtime_error("no model is named '" + typed + "': the cache " +
                           (models.empty() ? "is empty" : "has " + candidates(models)));
}

std::filesystem::path cache_folder(const std::string& chosen) {
  if (!chosen.empty()) return store::resolve(chosen);
  if (auto folder = store::default_folder()) return *folder;
  throw std::runtime_error("the disk cache is off: set POLYTRACE_CACHE_DIR or give --cache-dir");
}

Catalog::Catalog(std::filesystem::path path)
    : path_(std::move(path)), folder_(open_folder(path_)) {}

std::vector<store::File> Catalog::files() const {
  return folder_ ? folder_->entries() : std::vector<store::File>();
}

std::vector<store::File> Catalog::temporaries(bool only_abandoned) const {
  std::vector<store::File> found;
  if (!folder_) return found;
  for (const store::FileName& name : folder_->names()) {
    if (!name.nonce || (only_abandoned && !folder_->is_abandoned(name))) continue;
    if (const auto file = folder_->status(name)) found.push_back(*file);
  }
  return found;
}

std::optional<Stored> Catalog::read(const store::File& file, Part part) const {
  auto entry = folder_ ? folder_->read(file.name, part) : std::nullopt;
  if (!entry) return std::nullopt;
  return Stored{std::move(*entry), file};
}

Contents Catalog::read(Part part) const {
  Contents contents;
  for (const store::File& file : files()) {
    try {
      auto entry = read(file, part);
      if (!entry) continue;
      auto& graph = entry->specialization.graph;
      if (part == Part::Whole) graph = std::make_shared<graph::Graph>(graph::Graph{graph->inputs});
      contents.entries.push_back(std::move(*entry));
    } catch (const store::Damaged& damage) {
      contents.unusable.push_back({file, damage.what()});
    }
  }
  return contents;
}

std::vector<Stored> Catalog::heads(const std::optional<std::string>& model) const {
  Contents contents = read(Part::Head);
  if (!contents.unusable.empty()) {
    std::cerr << "polytrace: skipped " << counted(contents.unusable.size(), "entry", "entries")
              << " that cannot be read; `polytrace verify` says why\n";
  }
  if (model) {
    const std::string name = choose_model(contents.entries, *model);
    std::erase_if(contents.entries,
                  [&](const Stored& entry) { return entry.specialization.model != name; });
  }
  return std::move(contents.entries);
}

std::vector<store::File> Catalog::files_of(const std::string& id_prefix) const {
  if (id_prefix.empty()) throw std::runtime_error("the id is empty");
  const std::string start = lower(id_prefix);
  std::vector<store::File> found;
  std::set<std::string> ids;
  for (const store::File& file : files()) {
    const std::string id = graph::to_hex(file.name.id);
    if (!id.starts_with(start)) continue;
    found.push_back(file);
    ids.insert(id);
  }
  if (ids.empty()) {
    throw std::runtime_error("no entry in " + path_.string() + " has the id '" + id_prefix + "'");
  }
  if (ids.size() > 1) {
    throw std::runtime_error("the id '" + id_prefix + "' is ambiguous: " + candidates(ids));
  }
  return found;
}

Stored Catalog::load(const std::string& id_prefix) const {
  const store::File file =
      std::ranges::min(files_of(id_prefix), {}, [](const auto& one) { return one.name.format; });
  try {
    if (auto entry = read(file, Part::Whole)) return std::move(*entry);
    throw store::Damaged("it has just been removed");
  } catch (const store::Damaged& damage) {
    throw std::runtime_error("cannot read entry " + graph::to_hex(file.name.id) + ": " +
                             damage.what());
  }
}

bool Catalog::remove(const store::File& file) const {
  return folder_ && folder_->remove(file.name);
}

std::vector<store::ProcessCounters> Catalog::counters() const {
  return folder_ ? read_counters(*folder_) : std::vector<store::ProcessCounters>();
}

size_t Catalog::remove_counters() const { return folder_ ? store::remove_counters(*folder_) : 0; }

}  // namespace polytrace::cli
