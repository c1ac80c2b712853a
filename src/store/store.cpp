#include "store/store.h"

#include <algorithm>

#include "graph/hasher.h"
#include "log/log.h"
#include "store/folder.h"

namespace polytrace::store {
namespace {

// Up to this many entries, measuring the folder is cheap enough for every write.
constexpr size_t kSmallFolder = 256;
// A larger one is measured again after this fraction of the limit has been written.
constexpr uint64_t kSlackDivisor = 16;
// A model's entries mostly repeat each other's precedents.
constexpr size_t kEntriesForPrecedents = 6;

struct Problem {
  FileName name;
  std::string cause;
  bool cleared = false;
};

// Frees the name of an unusable entry, if the folder allows. Empty if someone else just did.
std::optional<Problem> clear_away(const Folder& folder, const FileName& name,
                                  const Damaged& damage) {
  try {
    if (const auto* newer = dynamic_cast<const NewerFormat*>(&damage)) {
      folder.rename(name, {name.key, name.id, newer->format});
      return Problem{name, damage.what()};
    }
    if (folder.remove(name)) return Problem{name, damage.what(), true};
    if (!folder.status(name)) return std::nullopt;
    return Problem{name, damage.what()};
  } catch (const std::system_error&) {
    return Problem{name, damage.what()};
  }
}

std::string topic_of(const std::filesystem::path& folder, const FileName& name) {
  return folder / FileName{name.key, name.id, std::min(name.format, kFormat)}.text();
}

void warn_about(const std::filesystem::path& folder, const std::vector<Problem>& problems) {
  if (problems.empty()) return;
  const auto cleared = std::ranges::find_if(problems, &Problem::cleared);
  const Problem& first = cleared != problems.end() ? *cleared : problems.front();
  std::string message = first.cleared ? "removed the damaged" : "skipped the";
  message += " cache entry " + (folder / first.name.text()).string() + ": " + first.cause;
  if (problems.size() > 1) {
    message += " (and " + std::to_string(problems.size() - 1) + " more could not be used)";
  }
  // One that is gone cannot be reported twice.
  if (first.cleared) return log::warn(message);
  warn_once(topic_of(folder, first.name), message);
}

void remove_if_abandoned(const Folder& folder, const FileName& name) {
  try {
    if (folder.is_abandoned(name)) folder.remove(name);
  } catch (const std::system_error& error) {
    log::debug(error.what());  // A read-only folder still serves its entries.
  }
}

// The entries that could hold `graph`, the latest format first. Clears out abandoned files too.
std::vector<FileName> candidates(const Folder& folder, const std::string& model,
                                 const std::string& torch_version, const graph::Graph& graph) {
  const uint64_t key = key_of(model, torch_version, graph);
  const uint64_t first_key = key_of(model, torch_version, graph, 1);
  std::vector<FileName> found;
  for (const FileName& name : folder.names()) {
    if (name.nonce) {
      remove_if_abandoned(folder, name);
    } else if (name.key == (name.format == 1 ? first_key : key)) {
      found.push_back(name);
    }
  }
  std::ranges::stable_sort(found, std::greater(), &FileName::format);
  return found;
}

FileName name_of(const graph::Specialization& saved, uint32_t format) {
  return {key_of(saved.model, saved.torch_version, *saved.graph, format), id_of(saved), format};
}

bool has_file(const Folder& folder, const FileName& name) {
  const auto file = folder.status(name);
  return file && file->regular;
}

std::optional<Entry> read_if_sound(const Folder& folder, const FileName& name, Folder::Part part) {
  try {
    return folder.read(name, part);
  } catch (const Damaged&) {
    return std::nullopt;
  }
}

bool is_of(const Entry& entry, const std::string& model, const std::string& torch_version) {
  return entry.specialization.model == model && entry.specialization.torch_version == torch_version;
}

bool has_fewer(const Folder& folder, const FileName& name, const graph::Precedents& precedents) {
  if (precedents.empty()) return false;
  const auto head = read_if_sound(folder, name, Folder::Part::Head);
  return head && head->precedent_count < count_storable(precedents);
}

std::optional<Entry> read_if_serving(const Folder& folder, const FileName& name,
                                     const graph::Graph& concrete, std::span<const int64_t> sizes) {
  const auto head = folder.read(name, Folder::Part::Head);
  if (!head || !guards::admits(head->specialization.guards, sizes)) return std::nullopt;
  auto entry = folder.read(name, Folder::Part::Whole);
  if (entry && find_difference(*entry->specialization.graph, sizes, concrete)) return std::nullopt;
  return entry;
}

}  // namespace

Store::Store(const std::filesystem::path& folder, uint64_t limit)
    : path_(resolve(folder)), limit_(limit) {}

std::optional<graph::Specialization> Store::find(const std::string& model,
                                                 const std::string& torch_version,
                                                 const graph::Graph& concrete,
                                                 std::span<const int64_t> sizes) try {
  const auto folder = Folder::open(path_);
  if (!folder) return std::nullopt;
  std::optional<graph::Specialization> found;
  std::vector<Problem> problems;
  for (const FileName& name : candidates(*folder, model, torch_version, concrete)) {
    if (name.format > kFormat) {
      problems.push_back({name, NewerFormat(name.format).what()});
      continue;
    }
    try {
      if (auto entry = read_if_serving(*folder, name, concrete, sizes)) {
        folder->touch(name);
        found = std::move(entry->specialization);
        break;
      }
    } catch (const Damaged& damage) {
      if (auto problem = clear_away(*folder, name, damage)) problems.push_back(std::move(*problem));
    }
  }
  // Another release's entries matter only where they may be the cause of a miss.
  if (found) std::erase_if(problems, [](const Problem& p) { return p.name.format > kFormat; });
  warn_about(path_, problems);
  return found;
} catch (const std::exception& error) {
  report(error);
  return std::nullopt;
}

std::optional<uint64_t> Store::find_graph(const graph::Specialization& fresh) try {
  const auto folder = Folder::open(path_);
  if (!folder) return std::nullopt;
  const uint32_t model_key = model_key_of(fresh.model, fresh.torch_version);
  const uint64_t first_key = key_of(fresh.model, fresh.torch_version, *fresh.graph, 1);
  for (const FileName& name : folder->names()) {
    // A whole key depends on the order of the inputs.
    const bool may_share = name.format == 1 ? name.key == first_key : name.key >> 32 == model_key;
    if (name.nonce || !may_share) continue;
    auto entry = read_if_sound(*folder, name, Folder::Part::Head);
    if (!entry || entry->operation_count != fresh.graph->operations.size() ||
        !is_of(*entry, fresh.model, fresh.torch_version)) {
      continue;
    }
    if (is_reordered(fresh, entry->specialization)) {
      entry = read_if_sound(*folder, name, Folder::Part::Whole);
    }
    if (entry && share_graph(fresh, entry->specialization))
      return graph_name(entry->specialization);
  }
  return std::nullopt;
} catch (const std::exception& error) {
  log::debug(error.what());
  return std::nullopt;
}

void Store::save(const graph::Specialization& specialization) try {
  const Folder folder = Folder::create(path_);
  const FileName name = name_of(specialization, kFormat);
  const FileName first_name = name_of(specialization, 1);
  const bool has_current = has_file(folder, name);
  const bool has_first = has_file(folder, first_name);
  uint64_t written = 0;
  try {
    if (has_current) folder.touch(name);
    if (!has_current || has_fewer(folder, name, specialization.precedents)) {
      written = write(folder, name, specialization);
    }
    if (has_first && has_file(folder, name)) folder.remove(first_name);
  } catch (const std::runtime_error& error) {
    if (!has_current && !has_first) throw;
    log::debug(error.what());  // The file that is there still serves.
    folder.touch(first_name);
  }
  if (written > 0) evict(folder, written);
} catch (const std::exception& error) {
  report(error);
}

graph::Precedents Store::precedents(const std::string& model,
                                    const std::string& torch_version) try {
  graph::Precedents all;
  const auto folder = Folder::open(path_);
  if (!folder) return all;
  const std::string prefix = graph::to_hex(model_key_of(model, torch_version)).substr(8);
  size_t taken = 0;
  for (const File& file : folder->entries(prefix)) {
    auto entry = read_if_sound(*folder, file.name, Folder::Part::Whole);
    if (!entry || !is_of(*entry, model, torch_version)) continue;
    all.merge(entry->specialization.precedents);
    if (++taken == kEntriesForPrecedents) break;
  }
  return all;
} catch (const std::exception& error) {
  log::debug(error.what());
  return {};
}

uint64_t Store::write(const Folder& folder, const FileName& name,
                      const graph::Specialization& specialization) const {
  const std::string bytes = encode(specialization);
  if (bytes.size() > limit_) {
    throw std::runtime_error("an entry of " + std::to_string(bytes.size()) +
                             " bytes is larger than POLYTRACE_CACHE_MAX_SIZE");
  }
  try {
    decode(bytes);
  } catch (const Damaged& damage) {
    throw std::runtime_error(std::string("a graph is not stored, because ") + damage.what());
  }
  try {
    folder.write(name, bytes);
  } catch (const std::system_error& error) {
    if (error.code() != std::errc::is_a_directory) throw;
    const std::string file = topic_of(path_, name);
    warn_once(file, "a folder is in the place of the cache entry " + file);
    return 0;
  }
  return bytes.size();
}

void Store::evict(const Folder& folder, uint64_t written) {
  const std::scoped_lock lock(mutex_);
  if (written <= allowance_) {
    allowance_ -= written;
    return;
  }
  std::vector<File> entries = folder.entries();
  const uint64_t slack = entries.size() > kSmallFolder ? limit_ / kSlackDivisor : 0;
  if (total_size(entries) > limit_) {
    for (const File& file : take_excess(entries, limit_ - slack)) folder.remove(file.name);
  }
  allowance_ = std::min(slack, limit_ - total_size(entries));
}

void Store::report(const std::exception& error) const {
  warn_once(path_.native(), "disk cache " + path_.string() + ": " + error.what());
}

}  // namespace polytrace::store
