// The JSON of a header or an index, which is parsed only if that takes little time and memory.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string>

namespace polytrace::checkpoint {

using Json = nlohmann::json;

// A whole SDXL pipeline has a header of 400 KB.
inline constexpr uint64_t kLargestJson = 16 << 20;

// What is wrong with a file. Whoever catches it adds the file's name.
struct Damaged : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// `subject` is what `Damaged` calls the text.
Json parse_object(const std::string& text, const char* subject);

}  // namespace polytrace::checkpoint
