// Reads the index of a checkpoint that is saved in several files, its shards:
//
//   index = JSON {"weight_map": {tensor's name: file's name, ...}, ...}
#pragma once

#include <filesystem>
#include <map>
#include <set>
#include <string>

namespace polytrace::checkpoint {

// The names of each shard's tensors, by its path from the index's folder.
using Shards = std::map<std::filesystem::path, std::set<std::string>>;

Shards read_index(const std::filesystem::path& path);

}  // namespace polytrace::checkpoint
