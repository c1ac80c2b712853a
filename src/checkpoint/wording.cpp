#include "checkpoint/wording.h"

#include <nlohmann/json.hpp>

namespace polytrace::checkpoint {

std::string in_quotes(std::string_view text) {
  constexpr size_t kEnd = 100;
  std::string shown(text);
  if (shown.size() > 2 * kEnd) shown.replace(kEnd, shown.size() - 2 * kEnd, "...");
  return nlohmann::json(shown).dump(-1, ' ', /*ensure_ascii=*/false,
                                    nlohmann::json::error_handler_t::replace);
}

}  // namespace polytrace::checkpoint
