// Numbers, strings, names and size expressions as TorchScript source.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "explore/wording.h"
#include "guards/expr.h"

namespace polytrace::torchscript {

using explore::joined;

std::string string_literal(std::string_view text);
std::string spelled(guards::Number number);
// With Python's arithmetic. `symbols` has the source of each size.
std::string spelled(const guards::Expr& expr, std::span<const std::string> symbols);
// Distinct identifiers: "text_embeds" for "added_cond_kwargs.text_embeds", "pair_0" for "pair[0]".
std::vector<std::string> identifiers(std::span<const std::string> paths);

}  // namespace polytrace::torchscript
