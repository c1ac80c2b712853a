#include "checkpoint/json.h"

#include <c10/util/StringUtil.h>

namespace polytrace::checkpoint {
namespace {

constexpr int64_t kMostValues = 500'000;

// Parsing allocates for each bracket and comma outside a string.
int64_t count_values(const std::string& text) {
  int64_t count = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '\\') ++i;
    if (letter == '"') in_string = !in_string;
    if (!in_string && (letter == '[' || letter == '{' || letter == ',')) ++count;
  }
  return count;
}

}  // namespace

Json parse_object(const std::string& text, const char* subject) {
  if (count_values(text) > kMostValues) {
    throw Damaged(c10::str(subject, " holds more than ", kMostValues, " values"));
  }
  // The parser's own message quotes the text, which may be long and need not be UTF-8.
  std::string where;
  try {
    if (Json object = Json::parse(text); object.is_object()) return object;
  } catch (const Json::parse_error& error) {
    where = c10::str(" in UTF-8: see byte ", error.byte);
  } catch (const Json::out_of_range&) {
    where = ": a number in it is too large";
  }
  throw Damaged(c10::str(subject, " is not a JSON object", where));
}

}  // namespace polytrace::checkpoint
