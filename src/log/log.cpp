// No torch header may be included here: torch and spdlog each bring their own version of fmt.
#include "log/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <string>

#include "log/printable.h"

namespace polytrace::log {
namespace {

spdlog::logger* make_logger() {
  auto* logger = new spdlog::logger("polytrace", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_pattern("[%n] %l: %v");
  logger->set_level(spdlog::level::warn);
  const char* setting = std::getenv("POLYTRACE_LOG");
  if (setting == nullptr || *setting == '\0') return logger;
  std::string name = setting;
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  const auto level = spdlog::level::from_str(name);
  if (level == spdlog::level::off && name != "off") {
    logger->warn("POLYTRACE_LOG={} is ignored: use debug, info, warn, error or off", setting);
  } else {
    logger->set_level(level);
  }
  return logger;
}

// Never destroyed, so that a model freed at exit can still log.
spdlog::logger& logger() {
  static spdlog::logger* const instance = make_logger();
  return *instance;
}

}  // namespace

bool debugging() { return logger().should_log(spdlog::level::debug); }
void debug(std::string_view message) { logger().debug("{}", message); }
void warn(std::string_view message) { logger().warn("{}", printable(message)); }

}  // namespace polytrace::log
