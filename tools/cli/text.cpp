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

struct Character {
  uint32_t code = 0;
  size_t bytes = 0;  // 0 if the text does not start with UTF-8
};

Character first_character(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const size_t bytes = std::countl_one(lead);
  if (bytes == 0) return {lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return {};
  uint32_t code = lead & (0x7f >> bytes);
  for (const char next : text.substr(1, bytes - 1)) {
    if ((next & 0xc0) != 0x80) return {};
    code = code << 6 | (next & 0x3f);
  }
  constexpr std::array<uint32_t, 5> kSmallest{0, 0, 0x80, 0x800, 0x10000};
  if (code < kSmallest[bytes] || code > 0x10ffff || (code >= 0xd800 && code < 0xe000)) return {};
  return {code, bytes};
}

bool is_control(uint32_t code) {
  const auto within = [&](uint32_t first, uint32_t last) { return code >= first && code <= last; };
  return code < 0x20 || within(0x7f, 0x9f) || within(0x200e, 0x200f) || within(0x2028, 0x202e) ||
         within(0x2066, 0x2069) || within(0xfffe, 0xffff);
}

std::string escaped(std::string_view text, bool controls_too) {
  std::string result;
  while (!text.empty()) {
    const auto [code, bytes] = first_character(text);
    if (bytes == 0) {
      result += formatted("\\x%02x", static_cast<uint8_t>(text[0]));
    } else if (controls_too && is_control(code)) {
      result += formatted(bytes == 1 ? "\\x%02x" : "\\u%04x", code);
    } else {
      result += text.substr(0, bytes);
    }
    text.remove_prefix(std::max<size_t>(bytes, 1));
  }
  return result;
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

std::string valid_utf8(std::string_view text) { return escaped(text, false); }
std::string printable(std::string_view text) { return escaped(text, true); }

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
