// show FILE and check, which another program answers so that this one never loads libtorch.
#include <unistd.h>

#include <system_error>

#include "verbs.h"

namespace polytrace::cli {
namespace {

[[noreturn]] void hand_over(const std::string& verb, const std::string& file, Output output,
                            const std::vector<std::string>& rest) {
  const auto program =
      std::filesystem::read_symlink("/proc/self/exe").replace_filename("polytrace-torchscript");
  std::vector<std::string> words{program, verb, file, output == Output::Json ? "json" : "text"};
  words.insert(words.end(), rest.begin(), rest.end());
  std::vector<char*> arguments(words.size() + 1);
  for (size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
  execv(program.c_str(), arguments.data());
  throw std::system_error(errno, std::generic_category(), "cannot start " + program.string());
}

}  // namespace

void show_file(const std::string& file, Output output) { hand_over("show", file, output, {}); }

void check(const CheckOptions& options, Output output) {
  std::vector<std::string> rest{options.method, options.range};
  for (const std::string& shape : options.shapes) rest.insert(rest.end(), {"shape", shape});
  for (const std::string& dtype : options.dtypes) rest.insert(rest.end(), {"dtype", dtype});
  hand_over("check", options.file, output, rest);
}

}  // namespace polytrace::cli
