// The names and axis orders under which an autoencoder's weights are published.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace polytrace::checkpoint {

// One of the model's tensors, as a checkpoint or a partition spec has it.
struct Match {
  size_t index = 0;
  // The axes are the kernel's sides, in, out. PyTorch's order is out, in, sides.
  bool flax_order = false;
  // Attention's weights are matrices in some layouts and 1x1 convolutions in others. This is 2 or 4
  // for such a weight, by the name that was looked up, and otherwise 0.
  int64_t projection_rank = 0;
};

// Finds a model's tensors by their names in any layout.
class NameIndex {
 public:
  explicit NameIndex(const std::vector<std::string>& model_names);

  std::optional<Match> find(std::string_view name) const;

 private:
  // A name that would stand for several tensors stands for none.
  using Positions = std::unordered_map<std::string, std::optional<size_t>>;

  Positions own_, unwrapped_, translated_;
  int64_t decoder_levels_ = 0;
};

// Without the `module.` and `_orig_mod.` that DataParallel and torch.compile add at any depth.
std::string unwrapped(std::string_view name);
// Takes off those that all the names start with, and so spares a layer that is called `module`.
void unwrap_together(std::vector<std::string>& names);

// The checkpoint of a whole pipeline holds the autoencoder under a prefix. Empty if there is none.
std::string_view autoencoder_prefix(std::string_view name);
// What the original training code saves beside the weights: the loss network and averages.
bool is_training_state(std::string_view name);

}  // namespace polytrace::checkpoint
