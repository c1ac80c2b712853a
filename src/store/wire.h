// The numbers and strings that an entry is made of.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace polytrace::store {

// An entry that cannot be used. The message never quotes the entry's own text.
struct Damaged : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Writer {
 public:
  void fixed(uint64_t value, int width) {
    for (int i = 0; i < width; ++i) bytes += static_cast<char>(value >> (8 * i));
  }
  void natural(uint64_t value) {
    for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
    bytes += static_cast<char>(value);
  }
  void integer(int64_t value) { natural((static_cast<uint64_t>(value) << 1) ^ (value >> 63)); }
  void text(std::string_view value) {
    natural(value.size());
    bytes += value;
  }

  std::string bytes;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  size_t remaining() const { return rest_.size(); }

  std::string_view take(uint64_t count) {
    if (count > rest_.size()) throw Damaged("it is truncated");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }
  uint64_t fixed(int width) {
    uint64_t value = 0;
    const std::string_view bytes = take(width);
    for (int i = 0; i < width; ++i) value |= uint64_t{static_cast<uint8_t>(bytes[i])} << (8 * i);
    return value;
  }
  uint64_t natural() {
    uint64_t value = 0;
    for (int shift = 0; shift < 64; shift += 7) {
      const uint64_t byte = fixed(1);
      value |= (byte & 0x7f) << shift;
      if (byte < 0x80) return value;
    }
    throw Damaged("a number is too long");
  }
  uint64_t below(uint64_t end, const char* what) {
    const uint64_t value = natural();
    if (value >= end) throw Damaged(std::string(what) + " is out of range");
    return value;
  }
  int64_t integer() {
    const uint64_t folded = natural();
    return static_cast<int64_t>((folded >> 1) ^ -(folded & 1));
  }
  std::string text() { return std::string(take(natural())); }

 private:
  std::string_view rest_;
};

}  // namespace polytrace::store
