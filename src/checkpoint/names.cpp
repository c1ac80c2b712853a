#include "checkpoint/names.h"

#include <algorithm>
#include <array>
#include <charconv>

namespace polytrace::checkpoint {
namespace {

enum class Part : uint8_t { Any, Attention, InAttention, Projection, Last };

// One run of a name's dotted pieces in each layout. `#` is a number, and `~` is the number of a
// decoder level counted from the other end.
struct Spellings {
  std::string_view diffusers, original, flax;
  Part part = Part::Any;
};

constexpr auto kLayouts = std::to_array<Spellings>({
    {"down_blocks.#.resnets.#", "down.#.block.#", "down_blocks_#.resnets_#"},
    {"down_blocks.#.attentions.#", "down.#.attn.#", "down_blocks_#.attentions_#", Part::Attention},
    {"down_blocks.#.downsamplers.0", "down.#.downsample", "down_blocks_#.downsamplers_0"},
    {"up_blocks.#.resnets.#", "up.~.block.#", "up_blocks_#.resnets_#"},
    {"up_blocks.#.attentions.#", "up.~.attn.#", "up_blocks_#.attentions_#", Part::Attention},
    {"up_blocks.#.upsamplers.0", "up.~.upsample", "up_blocks_#.upsamplers_0"},
    {"mid_block.resnets.0", "mid.block_1", "mid_block.resnets_0"},
    {"mid_block.resnets.1", "mid.block_2", "mid_block.resnets_1"},
    {"mid_block.attentions.0", "mid.attn_1", "mid_block.attentions_0", Part::Attention},
    {"conv_shortcut", "nin_shortcut", "conv_shortcut"},
    {"conv_norm_out", "norm_out", "conv_norm_out"},
    // FLUX.2 keeps these two inside its encoder and decoder.
    {"quant_conv", "encoder.quant_conv", "quant_conv"},
    {"post_quant_conv", "decoder.post_quant_conv", "post_quant_conv"},
    {"group_norm", "norm", "group_norm", Part::InAttention},
    // Older diffusers files have Flax's words for these four.
    {"to_q", "q", "query", Part::Projection},
    {"to_k", "k", "key", Part::Projection},
    {"to_v", "v", "value", Part::Projection},
    {"to_out.0", "proj_out", "proj_attn", Part::Projection},
    {"weight", "weight", "kernel", Part::Last},
    {"weight", "weight", "scale", Part::Last},
});

constexpr int64_t kMostLevels = 1000;

// The wrapper's piece that `name` starts with, or nothing.
std::string_view wrapper_of(std::string_view name) {
  for (const std::string_view wrapper : {"module.", "_orig_mod."}) {
    if (name.starts_with(wrapper)) return wrapper;
  }
  return {};
}

struct Spelled {
  std::string_view rest;
  std::vector<int64_t> numbers;
  std::optional<int64_t> reversed_level;
};

// Whether `text` starts with the whole pieces of `pattern`.
std::optional<Spelled> spelled_as(std::string_view pattern, std::string_view text, int64_t levels) {
  Spelled spelled;
  for (const char letter : pattern) {
    if (letter != '#' && letter != '~') {
      if (!text.starts_with(letter)) return std::nullopt;
      text.remove_prefix(1);
      continue;
    }
    uint16_t number = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc() || number >= kMostLevels) return std::nullopt;
    text.remove_prefix(end - text.data());
    if (letter == '~') spelled.reversed_level = number;
    spelled.numbers.push_back(letter == '~' ? levels - 1 - number : number);
  }
  if (!text.empty() && !text.starts_with('.')) return std::nullopt;
  spelled.rest = text;
  return spelled;
}

struct Translation {
  std::string name;  // diffusers'
  Match match;
  int64_t decoder_levels = 0;  // as many as this name shows
  bool in_attention = false;
};

// Translates the pieces at the start of `text` if the table has them, and returns the others.
std::optional<std::string_view> translate_start(std::string_view text, int64_t levels,
                                                Translation& done) {
  for (const Spellings& row : kLayouts) {
    if ((row.part == Part::InAttention || row.part == Part::Projection) && !done.in_attention) {
      continue;
    }
    for (const std::string_view pattern : {row.diffusers, row.original, row.flax}) {
      const auto spelled = spelled_as(pattern, text, levels);
      if (!spelled || (row.part == Part::Last && !spelled->rest.empty())) continue;
      auto number = spelled->numbers.begin();
      for (const char letter : row.diffusers) {
        done.name += letter == '#' ? std::to_string(*number++) : std::string(1, letter);
      }
      if (row.diffusers.starts_with("up_blocks")) {
        done.decoder_levels = spelled->reversed_level.value_or(spelled->numbers[0]) + 1;
      }
      if (row.part == Part::Attention) done.in_attention = true;
      if (row.part == Part::Projection)
        done.match.projection_rank = pattern == row.original ? 4 : 2;
      done.match.flax_order = pattern == "kernel";
      return spelled->rest;
    }
  }
  return std::nullopt;
}

Translation translate(std::string_view name, int64_t levels) {
  // Flax's trees are flattened with either separator, and often with their root.
  std::string dotted = unwrapped(name);
  std::ranges::replace(dotted, '/', '.');
  std::string_view text = dotted;
  if (text.starts_with("params.")) text.remove_prefix(text.find('.') + 1);

  Translation done;
  while (!text.empty()) {
    if (const auto rest = translate_start(text, levels, done)) {
      text = *rest;
    } else {
      const std::string_view piece = text.substr(0, text.find('.'));
      done.name += piece;
      text.remove_prefix(piece.size());
    }
    if (text.empty()) break;
    done.name += '.';
    text.remove_prefix(1);
  }
  if (!done.name.ends_with(".weight")) done.match.projection_rank = 0;
  return done;
}

}  // namespace

NameIndex::NameIndex(const std::vector<std::string>& model_names) {
  for (const std::string& name : model_names) {
    decoder_levels_ = std::max(decoder_levels_, translate(name, 0).decoder_levels);
  }
  for (size_t index = 0; index < model_names.size(); ++index) {
    const auto add = [&](Positions& positions, const std::string& name) {
      if (const auto [place, is_new] = positions.emplace(name, index); !is_new)
        place->second.reset();
    };
    add(own_, model_names[index]);
    add(unwrapped_, unwrapped(model_names[index]));
    add(translated_, translate(model_names[index], decoder_levels_).name);
  }
}

std::optional<Match> NameIndex::find(std::string_view name) const {
  const auto look_up = [](const Positions& positions, const std::string& key) {
    const auto found = positions.find(key);
    return found == positions.end() ? std::nullopt : found->second;
  };
  if (const auto index = look_up(own_, std::string(name))) return Match{*index};
  if (const auto index = look_up(unwrapped_, unwrapped(name))) return Match{*index};
  Translation translation = translate(name, decoder_levels_);
  const auto index = look_up(translated_, translation.name);
  if (!index) return std::nullopt;
  translation.match.index = *index;
  return translation.match;
}

std::string unwrapped(std::string_view name) {
  std::string kept;
  while (!name.empty()) {
    const size_t length = std::min(name.find('.'), name.size() - 1) + 1;
    if (wrapper_of(name).empty()) kept += name.substr(0, length);
    name.remove_prefix(length);
  }
  return kept;
}

void unwrap_together(std::vector<std::string>& names) {
  size_t length = 0;
  const auto rest_of = [&](std::string_view name) { return name.substr(length); };
  while (!names.empty()) {
    const std::string_view wrapper = wrapper_of(rest_of(names[0]));
    const auto has_it = [&](std::string_view name) { return rest_of(name).starts_with(wrapper); };
    if (wrapper.empty() || !std::ranges::all_of(names, has_it)) break;
    length += wrapper.size();
  }
  for (std::string& name : names) name.erase(0, length);
}

std::string_view autoencoder_prefix(std::string_view name) {
  for (const std::string_view prefix : {"first_stage_model.", "vae."}) {
    if (name.starts_with(prefix)) return prefix;
  }
  return {};
}

bool is_training_state(std::string_view name) {
  return name.starts_with("loss.") || name.starts_with("model_ema.");
}

}  // namespace polytrace::checkpoint
