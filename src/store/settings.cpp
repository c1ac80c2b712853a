#include "store/settings.h"

#include <pwd.h>
#include <unistd.h>

#include <array>
#include <cctype>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <mutex>
#include <set>
#include <string>

#include "log/log.h"

namespace polytrace::store {
namespace {

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Lower case, without spaces.
std::string folded(std::string_view text) {
  std::string result;
  for (const unsigned char c : text) {
    if (std::isspace(c) == 0) result += static_cast<char>(std::tolower(c));
  }
  return result;
}

std::filesystem::path home() {
  if (std::string set = environment("HOME"); !set.empty()) return set;
  passwd account{};
  passwd* found = nullptr;
  std::array<char, 4096> strings{};
  getpwuid_r(geteuid(), &account, strings.data(), strings.size(), &found);
  return found != nullptr ? found->pw_dir : "";
}

}  // namespace

std::optional<std::filesystem::path> default_folder() {
  const std::string chosen = environment("POLYTRACE_CACHE_DIR");
  if (folded(chosen) == "off") return std::nullopt;
  if (!chosen.empty()) return resolve(chosen);
  const std::filesystem::path xdg = environment("XDG_CACHE_HOME");
  if (xdg.is_absolute()) return xdg / "polytrace";
  if (const auto folder = home(); !folder.empty()) return resolve(folder / ".cache/polytrace");
  warn_once("home", "the disk cache is off: there is no home folder, so set POLYTRACE_CACHE_DIR");
  return std::nullopt;
}

std::filesystem::path resolve(const std::filesystem::path& folder) {
  std::filesystem::path expanded = folder;
  if (!folder.empty() && *folder.begin() == "~" && !home().empty()) {
    expanded = home().string() + folder.string().substr(1);
  }
  std::error_code failed;
  std::filesystem::path result = std::filesystem::absolute(expanded, failed);
  if (failed) return expanded;
  return result.has_filename() ? result : result.parent_path();
}

uint64_t size_limit() {
  const std::string setting = environment("POLYTRACE_CACHE_MAX_SIZE");
  if (setting.empty()) return kDefaultSizeLimit;
  if (const auto bytes = parse_size(setting)) return *bytes;
  const std::string message = "POLYTRACE_CACHE_MAX_SIZE=" + setting +
                              " is not a size such as 500M or 2 GiB, so the limit is 1 GiB";
  warn_once(message, message);
  return kDefaultSizeLimit;
}

std::optional<uint64_t> parse_size(std::string_view text) {
  while (text.starts_with(' ')) text.remove_prefix(1);
  double number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || !(number >= 0)) return std::nullopt;
  std::string unit = folded({end, text.end()});
  const size_t prefix = unit.empty() ? std::string::npos : std::string_view("kmgt").find(unit[0]);
  if (prefix != std::string::npos) {
    number = std::ldexp(number, 10 * static_cast<int>(prefix + 1));
    unit.erase(0, unit.substr(1).starts_with('i') ? 2 : 1);
  }
  if ((!unit.empty() && unit != "b") || number >= 0x1p63) return std::nullopt;
  return static_cast<uint64_t>(number);
}

void warn_once(std::string_view topic, std::string_view message) {
  struct Said {
    std::mutex mutex;
    std::set<std::string> topics;
  };
  static auto* const said = new Said;  // Never destroyed: a model may still run at exit.
  const std::scoped_lock lock(said->mutex);
  if (said->topics.emplace(topic).second) log::warn(message);
}

}  // namespace polytrace::store
