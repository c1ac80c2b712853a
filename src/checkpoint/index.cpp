#include "checkpoint/index.h"

#include <algorithm>

#include "checkpoint/input_file.h"
#include "checkpoint/json.h"
#include "checkpoint/wording.h"

namespace polytrace::checkpoint {
namespace {

// By its text alone: in Hugging Face's cache, every file is a link to another folder.
bool names_a_file_inside(const std::filesystem::path& file) {
  return file.is_relative() && file.has_filename() &&
         file.native().find('\0') == std::string::npos &&
         std::ranges::none_of(file, [](const auto& piece) { return piece == ".."; });
}

Shards shards_in(InputFile& file) {
  if (file.size() > kLargestJson) throw Damaged("it is larger than the limit of 16 MiB");
  std::string text(file.size(), '\0');
  file.read(0, text.size(), text.data());
  const Json index = parse_object(text, "it");
  const auto map = index.find("weight_map");
  if (map == index.end() || !map->is_object() || map->empty()) {
    throw Damaged("it has no \"weight_map\" from tensors to files");
  }
  Shards shards;
  for (const auto& item : map->items()) {
    if (!item.value().is_string()) throw Damaged("it gives no file for " + in_quotes(item.key()));
    const std::filesystem::path shard = item.value().get<std::string>();
    if (!names_a_file_inside(shard)) {
      throw Damaged(in_quotes(shard.string()) + " is not a file inside its folder");
    }
    shards[shard.lexically_normal()].insert(item.key());
  }
  return shards;
}

}  // namespace

Shards read_index(const std::filesystem::path& path) {
  InputFile file(path);
  try {
    return shards_in(file);
  } catch (const Damaged& damage) {
    throw std::invalid_argument(in_quotes(path.string()) +
                                " is not a sound checkpoint index: " + damage.what());
  }
}

}  // namespace polytrace::checkpoint
