#include "checkpoint/locate.h"

#include <fnmatch.h>

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "checkpoint/index.h"
#include "checkpoint/wording.h"

namespace polytrace::checkpoint {
namespace {

using Path = std::filesystem::path;
using Paths = std::vector<Path>;

// Hidden files, such as the "._model.safetensors" that macOS leaves, match no pattern.
bool is_named(const Path& path, const char* pattern) {
  return fnmatch(pattern, path.filename().c_str(), FNM_PERIOD) == 0;
}

// A variant such as "fp16" may stand before or after "index".
bool is_safetensors_index(const Path& path) { return is_named(path, "*.safetensors*.index*.json"); }

bool is_checkpoint(const Path& path) {
  return is_safetensors_index(path) || (is_named(path, "*.safetensors") && !is_shard(path));
}

// What `from_pretrained` takes unless it is asked for a variant.
bool is_default(const Path& path) {
  return std::ranges::any_of(
      std::initializer_list<std::string>{"model.safetensors",
                                         "diffusion_pytorch_model.safetensors"},
      [name = path.filename()](const std::string& usual) {
        return name == usual || name == usual + ".index.json";
      });
}

template <class Predicate>
Paths files_in(const Path& folder, Predicate is_wanted) {
  Paths found;
  for (const auto& item : std::filesystem::directory_iterator(folder)) {
    if (is_wanted(item.path())) found.push_back(item.path());
  }
  std::ranges::sort(found);
  return found;
}

std::string names_of(const Paths& paths) {
  constexpr size_t kMostShown = 20;
  std::string names;
  for (size_t i = 0; i < std::min(paths.size(), kMostShown); ++i) {
    names += (i > 0 ? ", " : "") + in_quotes(paths[i].filename().string());
  }
  return paths.size() > kMostShown ? names + ", ..." : names;
}

std::string advice_for(const Path& folder) {
  const Paths parts = files_in(folder, [](const Path& part) {
    return std::filesystem::is_directory(part) && !files_in(part, is_checkpoint).empty();
  });
  if (!parts.empty()) return ". Give one of its folders: " + names_of(parts);
  const Paths shards = files_in(folder, is_shard);
  if (!shards.empty()) return ", only shards without their index: " + names_of(shards);
  return ". Pickled and Flax files are not read";
}

Path checkpoint_in(const Path& folder) {
  const Paths choices = files_in(folder, is_checkpoint);
  if (choices.size() == 1) return choices[0];
  if (std::ranges::count_if(choices, is_default) == 1) {
    return *std::ranges::find_if(choices, is_default);
  }
  throw std::invalid_argument(
      in_quotes(folder.string()) +
      (choices.empty() ? " holds no safetensors checkpoint" + advice_for(folder)
                       : " holds several checkpoints. Give one of them: " + names_of(choices)));
}

Path index_listing(const Path& shard) {
  const Path folder = shard.has_parent_path() ? shard.parent_path() : ".";
  const Paths choices = files_in(folder, [&](const Path& path) {
    return is_safetensors_index(path) && read_index(path).contains(shard.filename());
  });
  if (choices.size() <= 1) return choices.empty() ? shard : choices[0];
  throw std::invalid_argument(
      in_quotes(shard.string()) +
      " is a shard of several checkpoints. Give one of them: " + names_of(choices));
}

}  // namespace

bool is_index(const Path& path) { return path.extension() == ".json"; }

bool is_shard(const Path& path) { return is_named(path, "*-[0-9]*-of-[0-9]*.safetensors"); }

Path locate(const Path& path) {
  if (std::filesystem::is_directory(path)) return checkpoint_in(path);
  return is_shard(path) && std::filesystem::exists(path) ? index_listing(path) : path;
}

}  // namespace polytrace::checkpoint
