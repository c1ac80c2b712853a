#include "checkpoint/checkpoint.h"

#include "checkpoint/index.h"
#include "checkpoint/locate.h"
#include "checkpoint/wording.h"

namespace polytrace::checkpoint {

Checkpoint::Checkpoint(const std::filesystem::path& path) : path_(locate(path)) {
  if (!is_index(path_)) {
    SafetensorsFile& file = files_.emplace_back(path_);
    for (const StoredTensor& stored : file.tensors()) items_.push_back({&file, &stored});
    return;
  }
  for (auto& [shard, names] : read_index(path_)) {
    SafetensorsFile& file = files_.emplace_back(path_.parent_path() / shard);
    for (const StoredTensor& stored : file.tensors()) {
      if (names.erase(stored.name) != 0) items_.push_back({&file, &stored});
    }
    if (!names.empty()) {
      throw std::invalid_argument(in_quotes(path_.string()) + " puts " + in_quotes(*names.begin()) +
                                  " in " + in_quotes(shard.string()) + ", which does not hold it");
    }
  }
}

}  // namespace polytrace::checkpoint
