// The sizes that warm, sweep, export and check go through, and what they found.
#pragma once

#include <compare>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <ostream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace polytrace {

// One value for each axis, which is a parameter of `inputs`: the height and the width, say.
struct Size {
  Size() = default;
  Size(int64_t height, int64_t width) : values{height, width} {}
  Size(std::initializer_list<int64_t> values) : values(values) {}

  int64_t operator[](size_t axis) const { return values[axis]; }
  auto operator<=>(const Size&) const = default;

  std::vector<int64_t> values;
};

// "16x17"
std::ostream& operator<<(std::ostream& out, const Size& size);

// The values that one parameter of `inputs` takes while polytrace explores.
struct Axis {
  static constexpr int64_t kMostValues = 1 << 16;

  // Both ends are included. These throw std::invalid_argument for no values, or too many.
  Axis(std::string name, int64_t first, int64_t last, int64_t step = 1);
  Axis(std::string name, std::vector<int64_t> values);

  std::string name;
  std::vector<int64_t> values;  // ascending
  int64_t example = 0;          // where exploring starts: the first, unless it is set
};
using Ranges = std::vector<Axis>;

// A list of sizes, or the ranges in which polytrace is to find those that matter.
struct Sizes {
  Sizes() = default;
  Sizes(std::initializer_list<Size> listed) : listed(listed) {}
  Sizes(std::vector<Size> listed) : listed(std::move(listed)) {}
  Sizes(Ranges ranges) : ranges(std::move(ranges)) {}

  std::optional<std::vector<Size>> listed;
  Ranges ranges{{"height", 8, 256}, {"width", 8, 256}};  // for a list, they only name the axes
};

// A size that has no specialization. One that exploring found stands for a part of the ranges.
struct Hole {
  enum class Kind : uint8_t {
    FellBack,    // the model ran eagerly
    Rejected,    // the model or `inputs` raised an error
    Unexplored,  // it is past a limit
  };

  Size size;
  std::string reason;
  Kind kind = Kind::FellBack;
};

// How a subject compares with the plain model.
struct CheckReport {
  std::vector<Size> crashes;
  std::vector<Size> wrong;         // runs, and gives another result than the model
  std::optional<Size> safe_size;   // of `check`: a plain trace taken at it serves every size
  std::vector<Size> not_replayed;  // the wrapped model ran eagerly, so nothing was tested
  std::vector<Size> rejected;      // the model itself fails
  std::vector<Size> sizes;         // all that were tried
  std::string text;

  // Throws std::runtime_error with the whole report if any size fails, or was not replayed.
  void assert_ok() const {
    if (!crashes.empty() || !wrong.empty() || !not_replayed.empty()) throw std::runtime_error(text);
  }
};

inline std::ostream& operator<<(std::ostream& out, const CheckReport& report) {
  return out << report.text;
}

}  // namespace polytrace
