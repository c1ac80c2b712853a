// verify, rm, prune and clear.
#include <algorithm>
#include <charconv>
#include <iostream>
#include <map>

#include "describe.h"
#include "graph/hasher.h"
#include "store/settings.h"
#include "text.h"
#include "verbs.h"

namespace polytrace::cli {
namespace {

std::chrono::duration<double> parse_age(const std::string& text) {
  const std::map<std::string, double> units{{"s", 1},    {"m", 60},    {"min", 60},
                                            {"h", 3600}, {"d", 86400}, {"w", 604800}};
  double count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  const auto unit = units.find(*end == ' ' ? end + 1 : end);
  if (error != std::errc() || !(count >= 0) || unit == units.end()) {
    throw std::runtime_error("'" + text + "' is not an age such as 90s, 45m, 12h, 30d or 2w");
  }
  return std::chrono::duration<double>(count * unit->second);
}

void remove_files(const Catalog& catalog, const std::vector<store::File>& files, Output output) {
  std::vector<std::string> ids;
  size_t temporaries = 0;
  uint64_t freed = 0;
  for (const store::File& file : files) {
    if (!catalog.remove(file)) continue;
    freed += file.size;
    if (file.name.nonce) {
      ++temporaries;
    } else {
      ids.push_back(graph::to_hex(file.name.id));
    }
  }
  if (output == Output::Json) {
    return print_json({{"removed", ids}, {"temporary_files", temporaries}, {"size", freed}});
  }
  std::cout << "Removed " << counted(ids.size(), "entry", "entries");
  if (temporaries > 0) std::cout << " and " << counted(temporaries, "temporary", "temporaries");
  std::cout << " (" << size_text(freed) << ")\n";
}

}  // namespace

bool verify(const Catalog& catalog, Output output) {
  const Contents contents = catalog.read(store::Folder::Part::Whole);
  Json damaged = Json::array();
  Json newer = Json::array();
  for (const Unusable& entry : contents.unusable) {
    const std::string id = graph::to_hex(entry.file.name.id);
    const std::string file = entry.file.name.text();
    (entry.is_newer() ? newer : damaged)
        .push_back({{"id", id}, {"file", file}, {"cause", entry.cause}});
    if (output == Output::Json) continue;
    std::cout << id << "  " << (entry.is_newer() ? "skipped" : styled(kRed, "damaged")) << ": "
              << entry.cause << "  (" << file << ")\n";
  }
  if (output == Output::Json) {
    print_json({{"sound", contents.entries.size()}, {"damaged", damaged}, {"newer", newer}});
  } else {
    std::cout << counted(contents.entries.size(), "entry is", "entries are") << " sound";
    if (!damaged.empty()) std::cout << ", " << damaged.size() << " damaged: run `polytrace prune`";
    std::cout << '\n';
  }
  return damaged.empty();
}

void remove(const Catalog& catalog, const std::vector<std::string>& ids,
            const std::optional<std::string>& model, Output output) {
  if (ids.empty() && !model) throw std::runtime_error("rm needs an ID or --model");
  // Nothing goes until every name is understood.
  std::vector<store::File> doomed;
  for (const std::string& id : ids) {
    std::ranges::copy(catalog.files_of(id), std::back_inserter(doomed));
  }
  if (model)
    std::ranges::transform(catalog.heads(model), std::back_inserter(doomed), &Stored::file);
  remove_files(catalog, doomed, output);
}

void prune(const Catalog& catalog, const std::optional<std::string>& max_size,
           const std::optional<std::string>& older_than, Output output) {
  const auto limit = max_size ? store::parse_size(*max_size) : store::size_limit();
  if (!limit) {
    throw std::runtime_error("'" + max_size.value_or("") + "' is not a size such as 500M or 2 GiB");
  }
  const auto age = older_than ? parse_age(*older_than) : std::chrono::duration<double>::max();
  const auto now = std::chrono::system_clock::now();

  std::vector<store::File> doomed = catalog.temporaries(/*only_abandoned=*/true);
  std::vector<store::File> kept;
  const auto sort_out = [&](const store::File& file, bool damaged) {
    (damaged || now - file.last_use > age ? doomed : kept).push_back(file);
  };
  const Contents contents = catalog.read(store::Folder::Part::Whole);
  for (const Stored& entry : contents.entries) sort_out(entry.file, false);
  for (const Unusable& entry : contents.unusable) sort_out(entry.file, !entry.is_newer());
  std::ranges::stable_sort(kept, std::greater(), &store::File::last_use);
  std::ranges::copy(take_excess(kept, *limit), std::back_inserter(doomed));
  remove_files(catalog, doomed, output);
}

void clear(const Catalog& catalog, Output output) {
  std::vector<store::File> doomed = catalog.temporaries(/*only_abandoned=*/false);
  std::ranges::copy(catalog.files(), std::back_inserter(doomed));
  remove_files(catalog, doomed, output);
}

}  // namespace polytrace::cli
