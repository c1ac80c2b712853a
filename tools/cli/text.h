// Text for a terminal, JSON or SVG. Whatever came from a model goes through one of the escapes.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "log/printable.h"

namespace polytrace::cli {

using log::printable;
using log::valid_utf8;
std::string xml_escaped(std::string_view text);

// Colours only on a terminal, and not under NO_COLOR. `style` is an SGR code.
std::string styled(std::string_view style, const std::string& text);
inline constexpr std::string_view kBold = "1", kDim = "2", kRed = "31", kGreen = "32";

// Escapes the cells and aligns the columns.
void print_table(const std::vector<std::vector<std::string>>& rows, bool has_heading);

std::string join(const std::vector<std::string>& parts, std::string_view separator = ", ");
std::string lower(std::string text);
std::string counted(size_t count, std::string_view one, std::string_view many);
std::string size_text(uint64_t bytes);
std::string age_text(std::chrono::system_clock::time_point time);
std::string iso_time(std::chrono::system_clock::time_point time);

}  // namespace polytrace::cli
