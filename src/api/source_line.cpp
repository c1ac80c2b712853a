#include "api/source_line.h"

#include <algorithm>
#include <array>
#include <cstdint>

#ifdef POLYTRACE_BACKTRACE_HEADER
#include POLYTRACE_BACKTRACE_HEADER
#endif

namespace polytrace::api {

std::string format_line(std::string_view path, int line) {
  return std::string(path.substr(path.rfind('/') + 1)) + ":" + std::to_string(line);
}

#ifdef POLYTRACE_BACKTRACE_HEADER
namespace {

constexpr std::array<std::string_view, 7> kLibraryFolders{"/ATen/",
                                                          "/c10/",
                                                          "/torch/csrc/",
                                                          "/torch/headeronly/",
                                                          "/include/c++/",
                                                          "/include/polytrace/",
                                                          POLYTRACE_GUARDS_FOLDER};

int visit_frame(void* found, uintptr_t /*address*/, const char* file, int line,
                const char* /*function*/) {
  if (file == nullptr) return 0;
  const std::string_view path = file;
  // Past this frame lies the code that calls the model, not the model.
  if (path.ends_with("/polytrace/polytrace.h")) return 1;
  if (path.starts_with(POLYTRACE_SOURCE_FOLDER) ||
      std::ranges::any_of(kLibraryFolders, [&](std::string_view folder) {
        return path.find(folder) != path.npos;
      })) {
    return 0;
  }
  *static_cast<std::string*>(found) = format_line(path, line);
  return 1;
}

void ignore_error(void* /*data*/, const char* /*message*/, int /*number*/) {}

}  // namespace

std::string model_line() {
  static backtrace_state* const state =
      backtrace_create_state(nullptr, /*threaded=*/1, ignore_error, nullptr);
  std::string found;
  if (state != nullptr) backtrace_full(state, 0, visit_frame, ignore_error, &found);
  return found;
}
#else
std::string model_line() { return {}; }
#endif

}  // namespace polytrace::api
