#include "runtime/switches.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string>

#include "trace/interception.h"

namespace polytrace::runtime {
namespace {

std::atomic<bool> steps_aside = false;

}  // namespace

bool is_disabled() {
  const char* setting = std::getenv("POLYTRACE_DISABLE");
  std::string value = setting == nullptr ? "" : setting;
  std::ranges::transform(value, value.begin(), [](unsigned char c) { return std::tolower(c); });
  return !value.empty() && value != "0" && value != "false" && value != "no" && value != "off";
}

void step_aside() { steps_aside = true; }
bool stands_aside() { return trace::Interception::active() || steps_aside; }

}  // namespace polytrace::runtime
