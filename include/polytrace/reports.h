// What warm and check found.
#pragma once

#include <cstdint>
#include <optional>
#include <ostream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace polytrace {

using Size = std::pair<int64_t, int64_t>;  // height and width

// A size at which the model ran eagerly.
struct Hole {
  Size size;
  std::string reason;
};

// What a plain trace does at other sizes than its own.
struct CheckReport {
  std::vector<Size> crashes;
  std::vector<Size> wrong;        // runs, and gives another result than the model
  std::optional<Size> safe_size;  // a plain trace taken at it serves every size
  std::string text;

  // Throws std::runtime_error with the whole report if any size fails.
  void assert_ok() const {
    if (!crashes.empty() || !wrong.empty()) throw std::runtime_error(text);
  }
};

inline std::ostream& operator<<(std::ostream& out, const CheckReport& report) {
  return out << report.text;
}

}  // namespace polytrace
