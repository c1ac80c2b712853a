#include "runtime/cache.h"

#include <algorithm>
#include <utility>

#include "graph/hasher.h"
#include "trace/weight_casts.h"

namespace polytrace::runtime {
namespace {

constexpr size_t kMostCodeSets = 256;

std::atomic<uint64_t> next_serial = 0;

std::string key_of(const Derivation& derivation) {
  graph::Hasher hasher;
  hasher.add(derivation.entry->specialization.graph_hash);
  for (const guards::Guard& guard : derivation.general.guards) hasher.add(guard.condition.hash());
  return derivation.context + graph::to_hex(hasher.digest());
}

}  // namespace

CachedSpecialization::CachedSpecialization(graph::Specialization specialization, std::string origin)
    : specialization(std::move(specialization)),
      id(graph::id_of(this->specialization)),
      serial(next_serial++),
      origin(std::move(origin)) {}

bool CachedSpecialization::was_generalized_with(uint64_t code) const {
  const std::scoped_lock lock(mutex_);
  return generalized_code_.contains(code);
}

void CachedSpecialization::note_generalized_with(uint64_t code) {
  const std::scoped_lock lock(mutex_);
  if (generalized_code_.size() >= kMostCodeSets) generalized_code_.clear();
  generalized_code_.insert(code);
}

Binding::Binding(StateId state, std::shared_ptr<CachedSpecialization> entry, trace::Tape tape,
                 Recipe recipe, std::shared_ptr<BranchSet> branch_set)
    : state(state),
      entry(std::move(entry)),
      recipe(std::move(recipe)),
      branch_set(std::move(branch_set)),
      answers(tape.answers()),
      cast_weights_(trace::cast_weights(tape)) {
  tape.let_go_of_weights();
  std::ranges::copy_if(tape.values, std::back_inserter(weights_),
                       [](const ir::Value& value) { return value.state.defined(); });
  tape_ = std::make_shared<trace::Tape>(std::move(tape));
}

bool Binding::fits_weights() const {
  const auto fits = [](const ir::Value& weight) { return weight.describes(weight.state); };
  return std::ranges::all_of(weights_, fits) &&
         std::ranges::all_of(cast_weights_, trace::owns_memory);
}

// Compiles without the lock, so that neither another thread nor a forked child waits for it.
std::shared_ptr<const replay::Executable> Binding::executable(Plans& plans) {
  std::unique_lock lock(mutex_);
  if (executable_) return executable_;
  const auto tape = tape_;
  lock.unlock();
  const auto made = plans.for_binding(*tape);
  const std::scoped_lock again(mutex_);
  if (!executable_) executable_ = made;
  tape_.reset();
  return executable_;
}

std::shared_ptr<const replay::Executable> Binding::executable_if_made() const {
  const std::scoped_lock lock(mutex_);
  return executable_;
}

void Binding::drop_capture(Plans& plans) {
  auto executable = executable_if_made();
  if (!executable || !executable->slot) return;
  executable = plans.executor.with_capture(*executable);
  const std::scoped_lock lock(mutex_);
  executable_.swap(executable);
}

std::shared_ptr<Binding> Cache::binding(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  auto binding = bindings_.find(key);
  if (binding) entries_.find(binding->entry->id);
  return binding;
}

void Cache::bind(const std::string& key, std::shared_ptr<Binding> binding) {
  Discarded discarded;
  const std::scoped_lock lock(mutex_);
  if (auto earlier = bindings_.find(key); earlier && earlier->answers != binding->answers) {
    size_t count = 1;
    for (const Binding* next = earlier.get(); next != nullptr; next = next->alternative.get())
      ++count;
    if (count <= limits::kAnswersForOneCall) binding->alternative = std::move(earlier);
  }
  bindings_.put(key, std::move(binding), discarded);
}

std::shared_ptr<Binding> Cache::latest_binding(const CachedSpecialization& entry) const {
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, latest] : bindings_.items()) {
    for (auto binding = latest; binding; binding = binding->alternative) {
      if (binding->entry->id == entry.id) return binding;
    }
  }
  return nullptr;
}

void Cache::unbind(const std::string& key) {
  Discarded discarded;
  const std::scoped_lock lock(mutex_);
  bindings_.erase(key, discarded);
}

std::shared_ptr<BranchSet> Cache::branch_set(const std::string& key, Call& call) const {
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [_, binding] : bindings_.items()) {
      if (binding->branch_set->key == key) return binding->branch_set;
    }
  }
  return std::make_shared<BranchSet>(key, call.input_names());
}

std::vector<std::shared_ptr<BranchSet>> Cache::branch_sets(StateId state) const {
  std::vector<std::shared_ptr<BranchSet>> found;
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, binding] : bindings_.items()) {
    if (binding->state == state && std::ranges::count(found, binding->branch_set) == 0) {
      found.push_back(binding->branch_set);
    }
  }
  return found;
}

std::vector<std::shared_ptr<Derivation>> Cache::derivations(const std::string& context,
                                                            std::span<const int64_t> sizes) const {
  std::vector<std::shared_ptr<Derivation>> admitting;
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, derivation] : derivations_.items()) {
    if (derivation->context == context && guards::admits(derivation->general.guards, sizes)) {
      admitting.push_back(derivation);
    }
  }
  return admitting;
}

void Cache::add(std::shared_ptr<Derivation> derivation) {
  const std::string key = key_of(*derivation);
  Discarded discarded{derivation};
  const std::scoped_lock lock(mutex_);
  if (!derivations_.find(key)) derivations_.put(key, std::move(derivation), discarded);
}

void Cache::touch(const Derivation& derivation) {
  const std::string key = key_of(derivation);
  const std::scoped_lock lock(mutex_);
  derivations_.find(key);
}

std::vector<std::shared_ptr<CachedSpecialization>> Cache::entries() const {
  std::vector<std::shared_ptr<CachedSpecialization>> all;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, entry] : entries_.items()) all.push_back(entry);
  return all;
}

std::shared_ptr<CachedSpecialization> Cache::add(std::shared_ptr<CachedSpecialization> entry) {
  Discarded discarded;
  const std::scoped_lock lock(mutex_);
  if (auto earlier = entries_.find(entry->id)) return earlier;
  entries_.put(entry->id, entry, discarded);
  return entry;
}

std::vector<uint64_t> Cache::graph_hashes() const {
  std::vector<uint64_t> hashes;
  for (const auto& entry : entries()) hashes.push_back(graph_name(entry->specialization));
  std::ranges::sort(hashes);
  hashes.erase(std::unique(hashes.begin(), hashes.end()), hashes.end());
  return hashes;
}

void Cache::forget(StateId state) {
  Discarded discarded;
  const std::scoped_lock lock(mutex_);
  const auto depends = [&](const auto& held) { return held.state == state; };
  bindings_.erase_if(depends, discarded);
  derivations_.erase_if(depends, discarded);
}

void Cache::drop_captures(StateId state, Plans& plans) {
  std::vector<std::shared_ptr<Binding>> found;
  std::unique_lock lock(mutex_);
  for (const auto& [key, latest] : bindings_.items()) {
    for (auto binding = latest; binding && binding->state == state; binding = binding->alternative)
      found.push_back(binding);
  }
  lock.unlock();
  for (const auto& binding : found) binding->drop_capture(plans);
}

void Cache::forget_outdated() {
  Discarded discarded;
  const std::scoped_lock lock(mutex_);
  const auto is_outdated = [](const Binding& binding) {
    const auto executable = binding.executable_if_made();
    return executable && executable->slot && !binding.fits_weights();
  };
  bindings_.erase_if(is_outdated, discarded);
}

}  // namespace polytrace::runtime
