// xxHash over a sequence of fields.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace polytrace::graph {

uint64_t hash_bytes(std::string_view bytes);

class Hasher {
 public:
  void add(uint64_t number) {
    bytes_.append(reinterpret_cast<const char*>(&number), sizeof number);
  }
  void add(std::string_view text) {
    add(text.size());
    bytes_ += text;
  }
  uint64_t digest() const { return hash_bytes(bytes_); }

 private:
  std::string bytes_;
};

// Sixteen hexadecimal digits.
std::string to_hex(uint64_t hash);

}  // namespace polytrace::graph
