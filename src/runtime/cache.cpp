#include "runtime/cache.h"

#include <algorithm>
#include <utility>

#include "graph/hasher.h"
#include "trace/loans.h"

namespace polytrace::runtime {
namespace {

constexpr size_t kMostVettedCodeSets = 256;

std::string key_of(const Derivation& derivation) {
  graph::Hasher hasher;
  hasher.add(derivation.entry->specialization.graph_hash);
  for (const guards::Guard& guard : derivation.general.guards) hasher.add(guard.condition.hash());
  return derivation.context + graph::to_hex(hasher.digest());
}

}  // namespace

Entry::Entry(graph::Specialization specialization, std::string origin)
    : specialization(std::move(specialization)),
      id(graph::id_of(this->specialization)),
      origin(std::move(origin)) {}

bool Entry::is_vetted_for(uint64_t code) const {
  const std::scoped_lock lock(mutex_);
  return vetted_.contains(code);
}

void Entry::vet(uint64_t code) {
  const std::scoped_lock lock(mutex_);
  if (vetted_.size() >= kMostVettedCodeSets) vetted_.clear();
  vetted_.insert(code);
}

std::vector<std::string> Entry::rewrites() const {
  const std::scoped_lock lock(mutex_);
  return rewrites_;
}

void Entry::set_rewrites(std::vector<std::string> rewrites) {
  const std::scoped_lock lock(mutex_);
  rewrites_ = std::move(rewrites);
}

Binding::Binding(StateId state, std::shared_ptr<Entry> entry, trace::Tape tape, Recipe recipe,
                 std::shared_ptr<Coverage> coverage)
    : state(state),
      entry(std::move(entry)),
      recipe(std::move(recipe)),
      coverage(std::move(coverage)),
      answers(tape.answers()),
      lent_weights_(trace::lent_weights(tape)) {
  std::ranges::copy_if(tape.values, std::back_inserter(weights_),
                       [](const trace::Value& value) { return value.state.defined(); });
  tape_ = std::make_unique<trace::Tape>(std::move(tape));
}

bool Binding::fits_weights() const {
  const auto fits = [](const trace::Value& weight) { return weight.describes(weight.state); };
  return std::ranges::all_of(weights_, fits) &&
         std::ranges::all_of(lent_weights_, trace::owns_memory);
}

std::vector<c10::IValue> Binding::run(const Options& options, replay::GraphCache& graphs,
                                      const trace::Inputs& inputs, replay::Journal& journal) {
  prepare(options, graphs);
  return slot_ ? graphs.run(slot_, inputs, journal) : plan_->run(inputs, journal);
}

void Binding::prepare(const Options& options, replay::GraphCache& graphs) {
  const std::scoped_lock lock(mutex_);
  if (tape_) {
    const std::unique_ptr<trace::Tape> tape = std::move(tape_);
    plan_ = std::make_unique<replay::Plan>(replay::Plan::optimized(std::move(*tape), options));
    entry->set_rewrites(plan_->rewrites());
    if (options.fast_cuda) slot_ = graphs.admit(*plan_);
  }
  TORCH_CHECK(plan_, "its plan could not be prepared");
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

void Cache::unbind(const std::string& key) {
  Discarded discarded;
  const std::scoped_lock lock(mutex_);
  bindings_.erase(key, discarded);
}

std::shared_ptr<Coverage> Cache::coverage(const std::string& key, Call& call) const {
  {
    const std::scoped_lock lock(mutex_);
    for (const auto& [_, binding] : bindings_.entries()) {
      if (binding->coverage->key == key) return binding->coverage;
    }
  }
  return std::make_shared<Coverage>(key, call.input_names());
}

std::vector<std::shared_ptr<Coverage>> Cache::coverages(StateId state) const {
  std::vector<std::shared_ptr<Coverage>> found;
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, binding] : bindings_.entries()) {
    if (binding->state == state && std::ranges::count(found, binding->coverage) == 0) {
      found.push_back(binding->coverage);
    }
  }
  return found;
}

std::vector<std::shared_ptr<Derivation>> Cache::derivations(const std::string& context,
                                                            std::span<const int64_t> sizes) const {
  std::vector<std::shared_ptr<Derivation>> admitting;
  const std::scoped_lock lock(mutex_);
  for (const auto& [key, derivation] : derivations_.entries()) {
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

std::vector<std::shared_ptr<Entry>> Cache::entries() const {
  std::vector<std::shared_ptr<Entry>> all;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, entry] : entries_.entries()) all.push_back(entry);
  return all;
}

std::shared_ptr<Entry> Cache::add(std::shared_ptr<Entry> entry) {
  Discarded discarded;
  const std::scoped_lock lock(mutex_);
  if (auto earlier = entries_.find(entry->id)) return earlier;
  entries_.put(entry->id, entry, discarded);
  return entry;
}

void Cache::forget(StateId state) {
  Discarded discarded;
  const std::scoped_lock lock(mutex_);
  const auto depends = [&](const auto& held) { return held.state == state; };
  bindings_.erase_if(depends, discarded);
  derivations_.erase_if(depends, discarded);
}

void Cache::forget_outdated() {
  Discarded discarded;
  const std::scoped_lock lock(mutex_);
  bindings_.erase_if([](const Binding& binding) { return !binding.fits_weights(); }, discarded);
}

}  // namespace polytrace::runtime
