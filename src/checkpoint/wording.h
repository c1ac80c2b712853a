// Text from a file or a path, made fit for a message.
#pragma once

#include <string>
#include <string_view>

namespace polytrace::checkpoint {

// In quotes, on one line, valid UTF-8, and with the middle left out if it is long.
std::string in_quotes(std::string_view text);

}  // namespace polytrace::checkpoint
