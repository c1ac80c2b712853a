// Sizes in words: a grid of marks, and a rule that tells two sets of sizes apart.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "polytrace/reports.h"

namespace polytrace::explore {

std::string joined(std::span<const std::string> parts, std::string_view separator = ", ");
// "16x17"
std::string size_name(const Size& size);
// What went wrong, without TorchScript's, Python's or C++'s traceback.
std::string gist_of(const std::exception& error);

// The first axis goes down and the second across. Where sizes share a cell, it shows the mark that
// comes first in `precedence`.
std::string draw_grid(const std::map<Size, char>& marks, std::string_view precedence);
// Such as "H % 4 == 0 and W % 4 == 0": met by all that work and none that fail.
std::optional<std::string> find_condition(std::span<const Size> working,
                                          std::span<const Size> failing,
                                          std::span<const std::string> axes);

}  // namespace polytrace::explore
