// Finds the checkpoint that a path stands for, by the names that diffusers and transformers save.
#pragma once

#include <filesystem>

namespace polytrace::checkpoint {

bool is_index(const std::filesystem::path& path);
// Named like "model-00001-of-00002.safetensors".
bool is_shard(const std::filesystem::path& path);

// A folder's safetensors file or index, the index that lists a shard, or else `path` itself.
// Throws std::invalid_argument with the choices if there are several, or if a folder has none.
std::filesystem::path locate(const std::filesystem::path& path);

}  // namespace polytrace::checkpoint
