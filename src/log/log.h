// Messages on standard error. POLYTRACE_LOG sets the level: debug, info, warn (the default) or off.
#pragma once

#include <string_view>

namespace polytrace::log {

bool debugging();
void debug(std::string_view message);
void warn(std::string_view message);

}  // namespace polytrace::log
