// Finds the model's own line on the C++ call stack.
#pragma once

#include <string>
#include <string_view>

namespace polytrace::api {

// "file.cpp:12", without the folder.
std::string format_line(std::string_view path, int line);

// The innermost line outside libtorch and polytrace. Empty without debug information for it.
std::string model_line();

}  // namespace polytrace::api
