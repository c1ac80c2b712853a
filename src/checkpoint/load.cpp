#include "checkpoint/load.h"

#include <ATen/MemoryOverlap.h>
#include <c10/core/InferenceMode.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "checkpoint/checkpoint.h"
#include "checkpoint/conversion.h"
#include "checkpoint/locate.h"
#include "checkpoint/names.h"
#include "checkpoint/wording.h"
#include "graph/hasher.h"
#include "polytrace/weights.h"

namespace polytrace {
namespace checkpoint {
namespace {

using Sizes = std::vector<int64_t>;

// One kind of misfit: how often it occurs, and the first few.
struct Complaint {
  static constexpr int kExamples = 3;

  void add(const std::string& example) {
    if (++count <= kExamples) examples += (count > 1 ? ", " : "") + example;
  }
  std::string line() const {
    if (count == 0) return {};
    return c10::str("\n  ", count, " ", kind, ": ", examples, count > kExamples ? ", ..." : "");
  }

  const char* kind;
  int64_t count = 0;
  std::string examples;
};

void refuse_if_any(const std::string& complaints, const Checkpoint& checkpoint) {
  if (complaints.empty()) return;
  throw std::invalid_argument(
      in_quotes(checkpoint.path().string()) +
      (is_shard(checkpoint.path()) ? ", a shard that no index beside it lists," : "") +
      " does not fit the model, which is unchanged. Of its keys:" + complaints);
}

struct Source {
  SafetensorsFile* file = nullptr;
  const StoredTensor* stored = nullptr;
  Sizes axes;  // the stored ones, in PyTorch's order
};

Sizes whole_sizes(const Target& target) {
  Sizes sizes = target.tensor.sizes().vec();
  for (const Cut& cut : target.cuts) sizes.at(cut.axis) *= cut.count;
  return sizes;
}

Sizes axes_of(const StoredTensor& stored, const Match& match) {
  Sizes axes(stored.sizes.size());
  std::iota(axes.begin(), axes.end(), 0);
  if (match.flax_order && axes.size() >= 2) {
    std::rotate(axes.begin(), axes.end() - 2, axes.end());
    std::swap(axes[0], axes[1]);
  }
  return axes;
}

// Why the stored tensor cannot fill the target, or nothing.
std::string misfit(const Source& source, const Match& match, const Target& target) {
  const StoredTensor& stored = *source.stored;
  if (!stored.type || !is_convertible(*stored.type, target.tensor.scalar_type())) {
    return c10::str("holds ", in_quotes(stored.type_name), " for the model's ",
                    target.tensor.scalar_type());
  }
  Sizes given;
  for (const int64_t axis : source.axes) given.push_back(stored.sizes[axis]);
  Sizes wanted = whole_sizes(target);
  for (Sizes* sizes : {&given, &wanted}) {
    while (match.projection_rank != 0 && sizes->size() > 2 && sizes->back() == 1) sizes->pop_back();
  }
  if (given == wanted) return {};
  return c10::str("is ", c10::IntArrayRef(stored.sizes), match.flax_order ? " in Flax's order" : "",
                  " for the model's ", c10::IntArrayRef(whole_sizes(target)));
}

// Empty if the file holds only the model, or the model is itself laid out under the prefix.
std::string_view prefix_in(const std::vector<std::string>& keys, const NameIndex& names) {
  for (const std::string& key : keys) {
    const std::string name = unwrapped(key);
    const std::string_view prefix = autoencoder_prefix(name);
    if (!prefix.empty() && !names.find(key) && names.find(name.substr(prefix.size())))
      return prefix;
  }
  return {};
}

std::vector<Source> find_sources(std::span<const Target> targets, const Checkpoint& checkpoint) {
  std::vector<std::string> model_names, keys;
  for (const Target& target : targets) model_names.push_back(target.name);
  for (const auto& item : checkpoint.items()) keys.push_back(item.stored->name);
  unwrap_together(model_names);
  unwrap_together(keys);
  const NameIndex names(model_names);
  const std::string_view prefix = prefix_in(keys, names);

  Complaint missing{"missing"}, unexpected{"unexpected"}, misshapen{"misshapen"};
  Complaint repeated{"given twice"};
  std::vector<Source> sources(targets.size());
  // Tied weights are saved under one of their names.
  std::unordered_set<const c10::TensorImpl*> filled;
  for (size_t i = 0; i < keys.size(); ++i) {
    const StoredTensor& stored = *checkpoint.items()[i].stored;
    std::string name = prefix.empty() ? keys[i] : unwrapped(keys[i]);
    if (!name.starts_with(prefix)) continue;
    name.erase(0, prefix.size());
    const std::optional<Match> match = names.find(name);
    if (!match) {
      if (!is_training_state(unwrapped(name))) unexpected.add(in_quotes(stored.name));
      continue;
    }
    Source& source = sources[match->index];
    if (source.stored != nullptr) {
      repeated.add(in_quotes(stored.name) + " is also " + in_quotes(source.stored->name));
      continue;
    }
    source = {checkpoint.items()[i].file, &stored, axes_of(stored, *match)};
    filled.insert(targets[match->index].tensor.unsafeGetTensorImpl());
    const std::string why = misfit(source, *match, targets[match->index]);
    if (!why.empty()) misshapen.add(in_quotes(stored.name) + " " + why);
  }
  for (const Target& target : targets) {
    if (!filled.contains(target.tensor.unsafeGetTensorImpl())) missing.add(in_quotes(target.name));
  }
  refuse_if_any(missing.line() + unexpected.line() + misshapen.line() + repeated.line(),
                checkpoint);
  return sources;
}

at::Tensor share_of(at::Tensor share, const Target& target) {
  for (const Cut& cut : target.cuts) share = share.chunk(cut.count, cut.axis).at(cut.index);
  // A copy lets the whole tensor go.
  return target.cuts.empty() ? share : share.clone();
}

}  // namespace

std::string digest_of(const at::Tensor& whole) {
  const at::Tensor values = whole.cpu().contiguous();
  return graph::to_hex(
      graph::hash_bytes({static_cast<const char*>(values.const_data_ptr()), values.nbytes()}));
}

std::vector<std::string> load(std::span<const Target> targets, const std::filesystem::path& path) {
  for (const Target& target : targets) {
    if (target.tensor.is_meta()) {
      throw std::invalid_argument(in_quotes(target.name) +
                                  " is on the meta device: give the model memory first");
    }
    if (target.tensor.layout() != at::kStrided ||
        at::has_internal_overlap(target.tensor) == at::MemOverlap::Yes) {
      throw std::invalid_argument(in_quotes(target.name) +
                                  " is sparse or expanded, so it cannot be written");
    }
  }
  const Checkpoint checkpoint(path);
  const std::vector<Source> sources = find_sources(targets, checkpoint);

  // The one mode in which every tensor may be written, parameter or inference tensor.
  const c10::InferenceMode inference;
  // Reading may fail, so nothing is written until all is read.
  std::vector<at::Tensor> values(targets.size());
  std::vector<std::string> digests(targets.size());
  Complaint out_of_range{"out of range"};
  for (size_t i = 0; i < targets.size(); ++i) {
    const auto& [file, stored, axes] = sources[i];
    if (stored == nullptr) continue;
    const c10::ScalarType type = targets[i].tensor.scalar_type();
    at::Tensor whole = file->read(*stored);
    // Every rank judges the whole, so that all refuse or none does.
    if (const auto lost = value_lost(whole, type)) {
      out_of_range.add(
          c10::str(in_quotes(stored->name), " holds ", *lost, " for the model's ", type));
      continue;
    }
    whole = whole.to(type).permute(axes).reshape(whole_sizes(targets[i]));
    if (targets[i].wants_digest) digests[i] = digest_of(whole);
    values[i] = share_of(std::move(whole), targets[i]);
  }
  refuse_if_any(out_of_range.line(), checkpoint);
  for (size_t i = 0; i < targets.size(); ++i) {
    if (values[i].defined()) targets[i].tensor.copy_(std::exchange(values[i], {}));
  }
  return digests;
}

}  // namespace checkpoint

void load_weights(torch::nn::Module& module, const std::filesystem::path& path) {
  std::vector<checkpoint::Target> targets;
  for (const auto& tensors : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : tensors) {
      if (item.value().defined()) targets.push_back({item.key(), item.value()});
    }
  }
  checkpoint::load(targets, path);
}

}  // namespace polytrace
