#include "trace/autocast_cache.h"

#include <ATen/autocast_mode.h>

#include <algorithm>

namespace polytrace::trace {
namespace {

namespace autocast = at::autocast;

bool is_nested() {
  autocast::increment_nesting();
  return autocast::decrement_nesting() > 0;
}

// The cache cannot be looked into, so it is shown a parameter that is no one else's.
at::Tensor cast_of_probe() {
  static const auto* const probe = [] {
    const c10::InferenceMode ordinary(false);
    return new at::Tensor(at::zeros({1}, at::kFloat).set_requires_grad(true));
  }();
  const c10::ScalarType type = autocast::get_autocast_dtype(at::kCPU);
  autocast::set_autocast_dtype(at::kCPU, at::kBFloat16);
  at::Tensor cast = cached_cast(*probe);
  autocast::set_autocast_dtype(at::kCPU, type);
  return cast;
}

}  // namespace

AutocastBlock AutocastBlock::current() {
  return {is_nested() || std::ranges::any_of(kDeviceTypes, autocast::is_autocast_enabled),
          autocast::is_autocast_cache_enabled()};
}

bool is_cacheable(const at::Tensor& tensor) {
  return tensor.defined() && tensor.scalar_type() == at::kFloat && tensor.requires_grad() &&
         autocast::is_autocast_enabled(tensor.device().type()) && tensor.is_leaf() &&
         !tensor.is_view();
}

bool autocast_keeps_casts() {
  return autocast::is_autocast_cache_enabled() && cast_of_probe().use_count() > 1;
}

at::Tensor cached_cast(const at::Tensor& tensor) {
  const c10::DeviceType device = tensor.device().type();
  return autocast::cached_cast(autocast::get_autocast_dtype(device), tensor, device);
}

Casts casts_of(const Node& node, const Metadata& result) {
  const c10::DeviceType device = result.device.type();
  if (result.dtype == at::kFloat || result.dtype != autocast::get_autocast_dtype(device))
    return Casts::Nothing;
  if (node.op.hasKernelForDispatchKey(autocast::get_autocast_dispatch_key_from_device_type(device)))
    return Casts::ItsArguments;
  // Any other may be made of operations that it does cast for.
  const bool is_known = node.is(kElementwise) || node.op.operator_name().name.ends_with("_norm");
  return is_known ? Casts::Nothing : Casts::Unknown;
}

WithoutAutocastCache::WithoutAutocastCache() : had_cache_(autocast::is_autocast_cache_enabled()) {
  autocast::set_autocast_cache_enabled(false);
}

WithoutAutocastCache::~WithoutAutocastCache() { autocast::set_autocast_cache_enabled(had_cache_); }

AutocastCacheUse::AutocastCacheUse() {
  if (callers_.is_open && autocast_keeps_casts())
    witness_.emplace(cast_of_probe().getIntrusivePtr());
}

void AutocastCacheUse::note_arguments(const Node& node, std::span<const c10::IValue> arguments) {
  cacheable_.clear();
  for (size_t i = 0; i < node.arguments.size(); ++i) {
    const ValueId id = node.arguments[i].value();
    if (id != kNoValue && is_cacheable(arguments[i].toTensor())) cacheable_.push_back(id);
  }
}

void AutocastCacheUse::note_results(const Tape& tape, const Node& node) {
  for (const ValueId id : node.written) {
    if (cached_memory_.contains(tape.values[id].storage))
      difference_ = "it writes to a weight whose cast autocast has kept";
  }
  if (cacheable_.empty() || all_values(node.results, [&](ValueId id) {
        return casts_of(node, tape.values[id]) == Casts::Nothing;
      })) {
    return;
  }
  const bool has_cache = autocast::is_autocast_cache_enabled();
  if (has_cache && !autocast_keeps_casts()) return;
  const Modes& modes = tape.modes[node.modes];
  const bool replay_has_cache = callers_.has_cache && modes.autocast == tape.modes[0].autocast &&
                                modes.autocast_dtype == tape.modes[0].autocast_dtype;
  const bool ends_in_the_call = has_cache && !callers_.is_open && is_nested();
  if (has_cache != replay_has_cache && !ends_in_the_call)
    difference_ = "an autocast block of its own changes which casts outlive the call";
  if (!has_cache) return;
  for (const ValueId id : cacheable_) cached_memory_.insert(tape.values[id].storage);
}

std::optional<Refusal> AutocastCacheUse::refusal(const Tape& tape) const {
  const char* difference = difference_;
  if (witness_ && witness_->expired()) difference = "it empties autocast's cache";
  if (callers_.is_open && !cached_memory_.empty() &&
      std::ranges::any_of(tape.nodes, &Node::casts_weight)) {
    difference = "autocast keeps the casts of weights that it widens for a while";
  }
  if (difference == nullptr) return std::nullopt;
  return Refusal{Reason::ChangesState, difference, {}};
}

}  // namespace polytrace::trace
