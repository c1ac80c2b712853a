#pragma once

#include <string>
#include <string_view>

namespace polytrace::log {

// PyTorch's errors go on with advice and a backtrace.
inline std::string first_line(std::string_view text) {
  return std::string(text.substr(0, text.find('\n')));
}

}  // namespace polytrace::log
