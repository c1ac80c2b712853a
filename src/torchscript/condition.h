// Sizes in words: a grid of marks, and a rule that tells two sets of sizes apart.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "polytrace/reports.h"

namespace polytrace::torchscript {

// "16x17"
std::string size_name(Size size);
// Heights go down and widths across.
std::string draw_grid(const std::map<Size, char>& marks);
// Such as "H % 4 == 0 and W % 4 == 0": met by all that work and none that fail.
std::optional<std::string> find_condition(std::span<const Size> working,
                                          std::span<const Size> failing);

}  // namespace polytrace::torchscript
