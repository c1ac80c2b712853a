// Where the cache is and how large it may grow.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string_view>

namespace polytrace::store {

inline constexpr uint64_t kDefaultSizeLimit = uint64_t{1} << 30;

// POLYTRACE_CACHE_DIR, else the XDG cache folder. Empty if the cache is turned off.
std::optional<std::filesystem::path> default_folder();

// Absolute, and with a leading `~` expanded.
std::filesystem::path resolve(const std::filesystem::path& folder);

// POLYTRACE_CACHE_MAX_SIZE, else the default.
uint64_t size_limit();

// The bytes in "500M", "1.5 GiB" or "4096". Every unit is a power of 1024.
std::optional<uint64_t> parse_size(std::string_view text);

// A process says one thing about each topic, however many models share the cache.
void warn_once(std::string_view topic, std::string_view message);

}  // namespace polytrace::store
