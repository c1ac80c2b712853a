// Escapes for text that came from a model.
#pragma once

#include <string>
#include <string_view>

namespace polytrace::log {

// Writes bytes that are not UTF-8 as `\xff`.
std::string valid_utf8(std::string_view text);
// Writes control characters so too, and those that reorder a line as `\u202e`.
std::string printable(std::string_view text);

}  // namespace polytrace::log
