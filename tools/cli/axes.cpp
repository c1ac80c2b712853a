#include "axes.h"

#include <algorithm>
#include <charconv>

namespace polytrace::cli {
namespace {

constexpr int kRankOfPictures = 4;
constexpr int kRankOfSequences = 3;

struct Input {
  std::string name;
  int rank;
};

std::vector<Input> inputs_of(const std::vector<Stored>& entries) {
  std::vector<Input> inputs;
  for (const Stored& entry : entries) {
    const graph::Specialization& known = entry.specialization;
    for (size_t i = 0; i < known.input_names.size(); ++i) {
      if (std::ranges::count(inputs, known.input_names[i], &Input::name) == 0)
        inputs.push_back({known.input_names[i], known.graph->inputs[i].rank});
    }
  }
  return inputs;
}

int rank_of(const std::vector<Input>& inputs, const std::string& name) {
  const auto found = std::ranges::find(inputs, name, &Input::name);
  if (found == inputs.end()) throw std::runtime_error("there is no input named '" + name + "'");
  return found->rank;
}

Axes last_two_of(const Input& input) {
  if (input.rank < 2) throw std::runtime_error("'" + input.name + "' has fewer than two sizes");
  return {{input.name, input.rank - 2}, {input.name, input.rank - 1}};
}

// "tokens:1", or "tokens.size(1)" as guards have it. A negative dimension counts from the end.
Axis parse_axis(const std::string& text, const std::vector<Input>& inputs) {
  const std::string_view separator = text.ends_with(')') ? ".size(" : ":";
  const size_t cut = text.rfind(separator);
  const char* const end = text.data() + text.size() - (text.ends_with(')') ? 1 : 0);
  Axis axis{text.substr(0, cut)};
  if (cut == std::string::npos ||
      std::from_chars(&text[cut + separator.size()], end, axis.dimension) !=
          std::from_chars_result{end, std::errc()}) {
    throw std::runtime_error("'" + text + "' is not a size such as hidden_states:1");
  }
  const int rank = rank_of(inputs, axis.input);
  if (axis.dimension < -rank || axis.dimension >= rank)
    throw std::runtime_error("'" + text + "' is past the rank, " + std::to_string(rank));
  if (axis.dimension < 0) axis.dimension += rank;
  return axis;
}

// A transformer's lengths, such as those of the picture's and the prompt's tokens, or else its one
// length and the batch.
Axes usual_axes(const std::vector<Input>& inputs) {
  const auto picture =
      std::ranges::find_if(inputs, [](const Input& one) { return one.rank >= kRankOfPictures; });
  if (picture != inputs.end()) return last_two_of(*picture);
  std::vector<Axis> lengths;
  for (const Input& input : inputs) {
    if (input.rank == kRankOfSequences) lengths.push_back({input.name, 1});
  }
  if (lengths.size() > 1) return {lengths[0], lengths[1]};
  if (lengths.size() == 1) return {{lengths[0].input, 0}, lengths[0]};
  const auto matrix = std::ranges::find(inputs, 2, &Input::rank);
  if (matrix != inputs.end()) return last_two_of(*matrix);
  throw std::runtime_error("no input has two sizes: choose them with --down and --across");
}

}  // namespace

std::optional<int> Axis::symbol_in(const Call& call) const {
  const auto place = call.find_input(input);
  if (!place || dimension >= place->second) return std::nullopt;
  return place->first + dimension;
}

std::string Axes::text() const {
  const bool is_picture = down.input == across.input && down.dimension >= kRankOfPictures - 2 &&
                          across.dimension == down.dimension + 1;
  return is_picture ? down.input + ", height down, width across"
                    : down.text() + " down, " + across.text() + " across";
}

Axes choose_axes(const std::vector<Stored>& entries, const MapOptions& options) {
  const std::vector<Input> inputs = inputs_of(entries);
  Axes usual;
  if (!options.input.empty()) {
    usual = last_two_of({options.input, rank_of(inputs, options.input)});
  } else if (options.down.empty() || options.across.empty()) {
    usual = usual_axes(inputs);
  }
  Axes axes{options.down.empty() ? usual.down : parse_axis(options.down, inputs),
            options.across.empty() ? usual.across : parse_axis(options.across, inputs)};
  if (axes.down == axes.across && options.across.empty()) axes.across = usual.down;
  if (axes.down == axes.across && options.down.empty()) axes.down = usual.across;
  if (axes.down == axes.across) throw std::runtime_error("--down and --across name the same size");
  return axes;
}

}  // namespace polytrace::cli
