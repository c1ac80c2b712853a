#include "text.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <iostream>

namespace polytrace::cli {
namespace {

template <typename... Values>
std::string formatted(const char* format, Values... values) {
  std::array<char, 48> buffer{};
  std::snprintf(buffer.data(), buffer.size(), format, values...);
  return buffer.data();
}

size_t width_of(std::string_view text) {
  return std::ranges::count_if(text, [](char c) { return (c & 0xc0) != 0x80; });
}

bool wants_colour() {
  const char* refusal = std::getenv("NO_COLOR");
  const char* terminal = std::getenv("TERM");
  return isatty(STDOUT_FILENO) != 0 && (refusal == nullptr || *refusal == '\0') &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

}  // namespace

std::string xml_escaped(std::string_view text) {
  std::string result;
  for (const char c : printable(text)) {
    const bool special = std::string_view("<>&\"'").find(c) != std::string_view::npos;
    result += special ? formatted("&#%d;", c) : std::string(1, c);
  }
  return result;
}

std::string styled(std::string_view style, const std::string& text) {
  static const bool colour = wants_colour();
  return colour ? "\x1b[" + std::string(style) + "m" + text + "\x1b[0m" : text;
}

void print_table(const std::vector<std::vector<std::string>>& rows, bool has_heading) {
  // One very long cell must not push every other row off the screen.
  constexpr size_t kWidestColumn = 72;
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::clamp(width_of(printable(row[i])), widths[i], kWidestColumn);
    }
  }
  for (const auto& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string cell = printable(row[i]);
      line += cell + std::string(widths[i] - std::min(widths[i], width_of(cell)) + 2, ' ');
    }
    line.erase(line.find_last_not_of(' ') + 1);
    std::cout << (has_heading && &row == rows.data() ? styled(kBold, line) : line) << '\n';
  }
}

std::string join(const std::vector<std::string>& parts, std::string_view separator) {
  std::string text;
  for (const std::string& part : parts) text.append(&part == parts.data() ? "" : separator) += part;
  return text;
}

std::string lower(std::string text) {
  std::ranges::transform(text, text.begin(), [](unsigned char c) { return std::tolower(c); });
  return text;
}

std::string counted(size_t count, std::string_view one, std::string_view many) {
  return std::to_string(count) + " " + std::string(count == 1 ? one : many);
}

std::string size_text(uint64_t bytes) {
  if (bytes < 1024) return std::to_string(bytes) + " B";
  const int power = (std::bit_width(bytes) - 1) / 10;
  const double units = static_cast<double>(bytes) / static_cast<double>(1ULL << (10 * power));
  return formatted("%.1f %ciB", units, " KMGTPE"[power]);
}

std::string age_text(std::chrono::system_clock::time_point time) {
  const int64_t minutes = (std::chrono::system_clock::now() - time) / std::chrono::minutes(1);
  if (minutes < 1) return "just now";
  if (minutes < 120) return std::to_string(minutes) + " min ago";
  const int64_t hours = minutes / 60;
  return hours < 48 ? std::to_string(hours) + " h ago" : std::to_string(hours / 24) + " days ago";
}

std::string iso_time(std::chrono::system_clock::time_point time) {
  const std::time_t seconds = std::chrono::system_clock::to_time_t(time);
  std::tm parts{};
  std::array<char, 32> buffer{};
  std::strftime(buffer.data(), buffer.size(), "%FT%TZ", gmtime_r(&seconds, &parts));
  return buffer.data();
}

}  // namespace polytrace::cli
