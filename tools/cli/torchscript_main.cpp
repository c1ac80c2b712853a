// polytrace-torchscript: the verbs that need libtorch. `polytrace` starts it, as
//
//   show FILE text|json
//   check FILE text|json METHOD FIRST-LAST [shape NAME=SIZES | dtype NAME=TYPE]...
#include <charconv>
#include <iostream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "graph/hasher.h"
#include "text.h"
#include "torchscript/check.h"
#include "torchscript/manifest.h"

namespace polytrace::cli {
namespace {

using Json = nlohmann::ordered_json;
using torchscript::FileInput;

constexpr int kSomeSizeFails = 1;
constexpr int kError = 2;
constexpr int64_t kLongestSide = int64_t{1} << 20;
constexpr int64_t kMostSides = 256;

void print_lines(std::ostream& out, const std::string& text) {
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) out << printable(line) << '\n';
}

void print_json(const Json& value) {
  std::cout << value.dump(2, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) << '\n';
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text.empty() ? text : text + separator);
  for (std::string part; std::getline(stream, part, separator);) parts.push_back(part);
  return parts;
}

std::optional<int64_t> side_in(std::string_view text) {
  int64_t side = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), side);
  const bool valid = error == std::errc() && end == text.end() && side > 0 && side <= kLongestSide;
  return valid ? std::optional(side) : std::nullopt;
}

std::vector<Size> sizes_in(const std::string& range) {
  const auto ends = split(range, '-');
  const auto first = side_in(ends.size() == 2 ? ends[0] : "");
  const auto last = side_in(ends.size() == 2 ? ends[1] : "");
  if (!first || !last || *last < *first || *last - *first >= kMostSides) {
    throw std::invalid_argument(c10::str("--range ", range,
                                         " is not FIRST-LAST, such as 8-23, with ", kMostSides,
                                         " sides at most"));
  }
  std::vector<Size> sizes;
  for (int64_t height = *first; height <= *last; ++height) {
    for (int64_t width = *first; width <= *last; ++width) sizes.emplace_back(height, width);
  }
  return sizes;
}

// Each size is a number, H, W, or a multiple such as 8H.
FileInput input_shaped(const std::string& name, const std::string& shape) {
  std::vector<std::pair<int64_t, char>> terms;
  for (std::string term : split(shape, 'x')) {
    const char side = term.ends_with('H') || term.ends_with('W') ? term.back() : ' ';
    if (side != ' ') term = term.size() == 1 ? "1" : term.substr(0, term.size() - 1);
    const auto factor = side_in(term);
    if (!factor) {
      throw std::invalid_argument(
          c10::str("--shape ", name, "=", shape, " is not like 2x4xHxW: each ",
                   "size is a positive number, H, W or a multiple as in 8H"));
    }
    terms.emplace_back(*factor, side);
  }
  return {name, [terms](const Size& size) {
            std::vector<int64_t> sizes;
            sizes.reserve(terms.size());
            for (const auto& [factor, side] : terms) {
              sizes.push_back(factor * (side == 'H' ? size[0] : side == 'W' ? size[1] : 1));
            }
            return sizes;
          }};
}

c10::ScalarType dtype_named(const std::string& name) {
  std::vector<std::string> known;
  for (const c10::ScalarType dtype : {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong,
                                      at::kInt, at::kShort, at::kChar, at::kByte, at::kBool}) {
    if (known.emplace_back(c10::getDtypeNames(dtype).first) == name) return dtype;
  }
  throw std::invalid_argument("there is no dtype " + name + ": choose from " + join(known));
}

std::vector<FileInput> inputs_in(std::span<const std::string> settings) {
  std::vector<FileInput> inputs;
  for (; settings.size() >= 2; settings = settings.subspan(2)) {
    const std::string option = "--" + settings[0] + " " + settings[1];
    const size_t equals = settings[1].find('=');
    if (equals == std::string::npos) throw std::invalid_argument(option + " lacks its NAME=");
    const std::string name = settings[1].substr(0, equals);
    const std::string value = settings[1].substr(equals + 1);
    const auto input = std::ranges::find(inputs, name, &FileInput::name);
    if (settings[0] == "shape") {
      if (input != inputs.end()) throw std::invalid_argument(option + " repeats its name");
      inputs.push_back(input_shaped(name, value));
    } else {
      if (input == inputs.end()) throw std::invalid_argument(option + " names no --shape");
      input->dtype = dtype_named(value);
    }
  }
  return inputs;
}

void show(const std::string& path, bool as_json) {
  Json all = Json::array();
  for (const auto& [method, known, only_at] : torchscript::read_manifest(path)) {
    const auto symbols = symbol_names(known);
    std::vector<std::string> inputs;
    for (const graph::TensorType& type : known.graph->inputs) {
      inputs.push_back(known.input_names[inputs.size()] + ": " + type.dtype);
    }
    const std::string graph = graph::to_hex(known.graph_hash);
    const std::string example = describe_sizes(known, known.example_sizes);
    Json& entry = all.emplace_back(Json{{"method", method},
                                        {"model", known.model},
                                        {"graph", graph},
                                        {"inputs", known.input_names},
                                        {"recorded_at", example},
                                        {"guards", Json::array()},
                                        {"only_at", only_at}});
    std::vector<std::vector<std::string>> rows;
    for (const guards::Guard& guard : known.guards) {
      rows.push_back({"", to_string(guard.condition, symbols), guard.source});
      entry["guards"].push_back({{"condition", rows.back()[1]}, {"source", guard.source}});
    }
    if (as_json) continue;
    std::cout << (all.size() > 1 ? "\n" : "")
              << styled(kBold, printable(method + "(" + join(inputs) + ")")) << '\n'
              << printable(
                     c10::str("Graph ", graph, " of ", known.model, ", recorded at ", example))
              << '\n';
    print_table(rows, false);
    for (const auto& sizes : only_at) {
      std::cout << "  only at " << printable(describe_sizes(known, sizes)) << '\n';
    }
  }
  if (as_json) print_json(all);
}

int run(std::span<const std::string> words) {
  if (words.size() == 3 && words[0] == "show") {
    show(words[1], words[2] == "json");
    return 0;
  }
  if (words.size() < 5 || words[0] != "check") {
    throw std::invalid_argument("polytrace-torchscript is started by `polytrace`; run that");
  }
  const CheckReport report =
      torchscript::check_file(words[1], words[3], inputs_in(words.subspan(5)), sizes_in(words[4]));
  if (words[2] == "json") {
    Json crashes = Json::array();
    for (const Size& size : report.crashes) crashes.push_back(size.values);
    print_json({{"crashes", crashes}, {"report", report.text}});
  } else {
    print_lines(std::cout, report.text);
  }
  return report.crashes.empty() ? 0 : kSomeSizeFails;
}

}  // namespace
}  // namespace polytrace::cli

int main(int argc, char** argv) {
  namespace cli = polytrace::cli;
  try {
    return cli::run(std::vector<std::string>(argv + 1, argv + argc));
  } catch (const std::exception& error) {
    cli::print_lines(std::cerr, std::string("polytrace: ") + error.what());
    return cli::kError;
  }
}
