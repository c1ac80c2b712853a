#include "runtime/cache_update.h"

#include <torch/headeronly/version.h>

#include <utility>

#include "log/log.h"
#include "runtime/attempt.h"
#include "trace/generalizer.h"

namespace polytrace::runtime {
namespace {

using Entries = std::vector<std::shared_ptr<CachedSpecialization>>;

bool same_input_strides(const trace::Tape& a, const trace::Tape& b) {
  return std::ranges::equal(std::span(a.values).first(a.input_count),
                            std::span(b.values).first(b.input_count), {}, &ir::Value::strides,
                            &ir::Value::strides);
}

// Holds the guards derived for this very state and call against what the model has just done.
// Returns one that foresaw it, or null.
std::shared_ptr<Derivation> test_derivations(Cache& cache, const Watched& watched,
                                             std::span<const int64_t> sizes) {
  auto admitting = cache.branch_set(watched.keys.branch_set, watched.call)
                       ->admitting(watched.keys.context, sizes);
  for (const auto& derivation : cache.derivations(watched.keys.context, sizes)) {
    if (std::ranges::count(admitting, derivation) == 0) admitting.push_back(derivation);
  }
  std::shared_ptr<Derivation> foreseen;
  for (const auto& derivation : admitting) {
    if (derivation->general.read_strides && !same_input_strides(derivation->tape, watched.tape)) {
      continue;
    }
    if (!has_same_input_layouts(watched.tape, derivation->general)) continue;
    if (derivation->tape.answers() != watched.tape.answers()) continue;
    if (derivation->recipe.same_as(watched.recipe) &&
        same_program(instantiate(derivation->tape, derivation->general, sizes), watched.tape)) {
      if (!foreseen) foreseen = derivation;
    } else if (!watched.call.vouches_for_state()) {
      log::debug("the model has changed in a way that only its code shows");
      cache.forget(watched.signature.state);
      return nullptr;
    } else {
      log::debug("a call contradicts guards that admit it, so they no longer stand alone");
      derivation->contradicted = true;
      derivation->entry->contradicted = true;
    }
  }
  return foreseen;
}

std::shared_ptr<CachedSpecialization> find_confirmed(const Entries& entries,
                                                     const graph::Graph& concrete,
                                                     std::span<const int64_t> sizes) {
  for (const auto& entry : entries) {
    const graph::Specialization& known = entry->specialization;
    if (known.graph->inputs == concrete.inputs && guards::admits(known.guards, sizes) &&
        !find_difference(*known.graph, sizes, concrete)) {
      return entry;
    }
  }
  return nullptr;
}

// Compares with the specialization that the call follows furthest.
std::string why_record(const Entries& entries, const graph::Graph& concrete,
                       std::span<const int64_t> sizes) {
  std::string why =
      entries.empty() ? "it was the first call" : "its tensors differ in number, rank or type";
  ptrdiff_t most_passed = -1;
  for (const auto& entry : entries) {
    const graph::Specialization& known = entry->specialization;
    if (known.graph->inputs != concrete.inputs) continue;
    const guards::Guard* broken = guards::first_broken(known.guards, sizes);
    if (broken == nullptr) {
      const auto difference = find_difference(*known.graph, sizes, concrete);
      return difference ? "the model took another path: " + *difference : "an input is empty";
    }
    if (broken - known.guards.data() > most_passed) {
      most_passed = broken - known.guards.data();
      why = "it breaks the guard " + guards::to_string(*broken, symbol_names(known));
    }
  }
  return why;
}

// Only a graph that the model does not have yet counts as a recording.
void add_guards(CacheUpdate& update, graph::Specialization fresh, std::string origin,
                const Entries& entries, store::Store* disk) {
  const auto shares = [&](const auto& entry) { return share_graph(fresh, entry->specialization); };
  std::optional<uint64_t> known;
  if (const auto held = std::ranges::find_if(entries, shares); held != entries.end()) {
    known = graph_name((*held)->specialization);
  } else if (disk != nullptr) {
    known = disk->find_graph(fresh);
    update.from_disk = known.has_value();
    if (known) origin = "its graph is on disk, under other guards";
  }
  if (known && *known != fresh.graph_hash) fresh.reordered_from = *known;
  update.new_guards = true;
  update.recorded = !known;
  update.entry = std::make_shared<CachedSpecialization>(std::move(fresh), std::move(origin));
}

trace::Generalization generalize(Call& call, const ir::Inputs& inputs, trace::Tape& tape,
                                 const Recipe& recipe) {
  const auto repeat = [&](std::span<const at::Tensor> stand_ins) {
    Outcome repeated = call.run_without_data(stand_ins);
    if (!repeated.recipe.same_as(recipe)) {
      throw trace::Refused(trace::Reason::NotRepeatable, "it returned something else");
    }
    return std::move(repeated.outputs);
  };
  return trace::generalize(tape, inputs, call, repeat);
}

trace::Generalization generalize(Watched& watched) {
  return generalize(watched.call, watched.signature.inputs, watched.tape, watched.recipe);
}

bool has_same_guards(const trace::Generalization& a, const trace::Generalization& b) {
  return std::ranges::equal(a.guards, b.guards, {}, &guards::Guard::condition,
                            &guards::Guard::condition);
}

void add_binding(Cache& cache, Watched& watched, const std::shared_ptr<BranchSet>& branch_set,
                 const std::shared_ptr<Derivation>& derivation,
                 const std::shared_ptr<CachedSpecialization>& entry) {
  branch_set->confirm(derivation, watched.keys.sizes);
  cache.bind(watched.keys.binding,
             std::make_shared<Binding>(watched.signature.state, entry, std::move(watched.tape),
                                       std::move(watched.recipe), branch_set));
}

}  // namespace

CacheUpdate update_cache(Cache& cache, store::Store* disk, const std::string& model,
                         Watched watched) {
  const Signature& signature = watched.signature;
  const std::vector<int64_t>& sizes = watched.keys.sizes;
  // Nothing may be concluded from a guess.
  std::optional<trace::Generalization>& early = watched.general;
  if (watched.tape.guesses_aliases && !early) early = generalize(watched);
  graph::Graph concrete = trace::concrete_graph(watched.tape, watched.recipe.structure);
  const Entries entries = cache.entries();
  const auto foreseen = test_derivations(cache, watched, sizes);
  const auto branch_set = cache.branch_set(watched.keys.branch_set, watched.call);
  const std::optional<uint64_t> code = watched.call.code_entered();

  CacheUpdate update{find_confirmed(entries, concrete, sizes), branch_set, foreseen};
  if (!update.entry && disk != nullptr) {
    if (auto stored = disk->find(model, TORCH_VERSION, concrete, sizes)) {
      update.entry = std::make_shared<CachedSpecialization>(
          *std::move(stored), "an earlier process left its graph on disk");
      update.from_disk = true;
    }
  }
  if (watched.is_one_off && update.entry && !foreseen && !early) {
    update.entry = cache.add(update.entry);
    return update;
  }
  // An equal tape does not prove that no value was read: only a pass without data does.
  if (!update.entry || !code || !update.entry->was_generalized_with(*code) || !foreseen) {
    trace::Generalization general = early ? *std::move(early) : generalize(watched);
    if (!update.entry) {
      std::string origin = why_record(entries, concrete, sizes);
      auto graph = std::make_shared<const graph::Graph>(
          general_graph(watched.tape, general, std::move(concrete)));
      add_guards(update,
                 {model, TORCH_VERSION, watched.call.input_names(), sizes, general.guards, graph,
                  hash(*graph)},
                 std::move(origin), entries, disk);
    }
    update.entry = cache.add(update.entry);
    if (code) update.entry->note_generalized_with(*code);
    // Other code may have come to the same tape under other guards.
    if (!foreseen || !has_same_guards(general, foreseen->general)) {
      update.derivation = std::make_shared<Derivation>(
          signature.state, watched.keys.context, update.entry, watched.tape, std::move(general),
          watched.recipe, watched.call.for_later());
      update.derivation->tape.let_go_of_weights();
    }
  } else {
    update.entry = cache.add(update.entry);
  }
  if (!update.derivation->general.read_strides) cache.add(update.derivation);
  add_binding(cache, watched, branch_set, update.derivation, update.entry);
  return update;
}

std::shared_ptr<CachedSpecialization> recheck(Cache& cache, Watched watched) {
  const std::vector<int64_t>& sizes = watched.keys.sizes;
  const auto derivation = test_derivations(cache, watched, sizes);
  if (!derivation) return nullptr;
  cache.touch(*derivation);
  auto entry = cache.add(derivation->entry);
  if (cache.binding(watched.keys.binding)) return entry;
  const auto branch_set = cache.branch_set(watched.keys.branch_set, watched.call);
  add_binding(cache, watched, branch_set, derivation, entry);
  return entry;
}

std::optional<trace::Refusal> repeat(const Derivation& derivation) {
  std::optional<trace::Refusal> refusal;
  if (!derivation.call) return refusal;
  derivation.call([&](Call& call) {
    trace::Tape tape = derivation.tape;
    refusal = attempt(call, [&] {
      const auto now = generalize(call, call.identify().inputs, tape, derivation.recipe);
      if (!has_same_guards(now, derivation.general) ||
          now.size_uses != derivation.general.size_uses)
        throw trace::Refused(trace::Reason::NotRepeatable, "it makes other use of the sizes");
    });
  });
  return refusal;
}

}  // namespace polytrace::runtime
