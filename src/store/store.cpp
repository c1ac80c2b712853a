#include "store/store.h"

#include <algorithm>

#include "log/log.h"
#include "store/folder.h"

namespace polytrace::store {
namespace {

// Up to this many entries, measuring the folder is cheap enough for every write.
constexpr size_t kSmallFolder = 256;
// A larger one is measured again after this fraction of the limit has been written.
constexpr uint64_t kSlackDivisor = 16;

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
  return folder / FileName{name.key, name.id}.text();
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
  const uint64_t key = key_of(model, torch_version, concrete);
  std::optional<graph::Specialization> found;
  std::vector<Problem> problems;
  for (const FileName& name : folder->names()) {
    if (name.nonce) remove_if_abandoned(*folder, name);
    if (found || name.nonce || name.key != key) continue;
    if (name.format > kFormat) {
      problems.push_back({name, NewerFormat(name.format).what()});
      continue;
    }
    try {
      if (auto entry = read_if_serving(*folder, name, concrete, sizes)) {
        folder->touch(name);
        found = std::move(entry->specialization);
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

void Store::save(const graph::Specialization& specialization) try {
  const Folder folder = Folder::create(path_);
  const FileName name{
      key_of(specialization.model, specialization.torch_version, *specialization.graph),
      id_of(specialization)};
  if (const auto file = folder.status(name); file && file->regular) return folder.touch(name);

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
    return warn_once(file, "a folder is in the place of the cache entry " + file);
  }
  evict(folder, bytes.size());
} catch (const std::exception& error) {
  report(error);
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
