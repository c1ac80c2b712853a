#include "runtime/learn.h"

#include <torch/headeronly/version.h>

#include <utility>

#include "log/log.h"
#include "trace/generalizer.h"

namespace polytrace::runtime {
namespace {

using Entries = std::vector<std::shared_ptr<Entry>>;

// Holds the guards derived for this very state and call against what the model has just done.
// Returns whether any of them foresaw it.
bool test_derivations(Cache& cache, const Watched& watched, std::span<const int64_t> sizes) {
  bool foreseen = false;
  for (const auto& derivation : cache.derivations(watched.keys.context, sizes)) {
    if (derivation->contradicted || derivation->tape.answers() != watched.tape.answers()) continue;
    if (derivation->recipe.same_as(watched.recipe) &&
        same_program(instantiate(derivation->tape, derivation->general, sizes), watched.tape)) {
      foreseen = true;
    } else {
      log::debug("a call contradicts guards that admit it, so they no longer stand alone");
      derivation->contradicted = true;
      derivation->entry->contradicted = true;
    }
  }
  return foreseen;
}

std::shared_ptr<Entry> find_confirmed(const Entries& entries, const graph::Graph& concrete,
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

}  // namespace

Lesson learn(Cache& cache, store::Store* disk, const std::string& model, Watched watched,
             bool for_guards_alone) {
  const Signature& signature = watched.signature;
  const std::vector<int64_t> sizes = signature.inputs.sizes();
  const graph::Graph concrete = concrete_graph(watched.tape, watched.recipe.structure);
  const Entries entries = cache.entries();
  const bool foreseen = test_derivations(cache, watched, sizes);
  const std::optional<uint64_t> code = watched.call.code_entered();

  Lesson lesson{find_confirmed(entries, concrete, sizes)};
  if (!lesson.entry && disk != nullptr) {
    if (auto stored = disk->find(model, TORCH_VERSION, concrete, sizes)) {
      lesson.entry = std::make_shared<Entry>(*std::move(stored),
                                             "it was needed before, and is taken from disk");
      lesson.from_disk = true;
    }
  }
  // An equal tape does not prove that no value was read: only a pass without data does.
  if (!lesson.entry || !code || !lesson.entry->is_vetted_for(*code) ||
      (for_guards_alone && !foreseen)) {
    const auto repeat = [&](std::span<const at::Tensor> stand_ins) {
      Outcome repeated = watched.call.run_without_data(stand_ins);
      if (!repeated.recipe.same_as(watched.recipe)) {
        throw trace::Refused(trace::Reason::NotRepeatable, "it returned something else");
      }
      return std::move(repeated.outputs);
    };
    trace::Generalization general =
        generalize(watched.tape, signature.inputs, watched.call, repeat);
    if (!lesson.entry) {
      auto graph = std::make_shared<const graph::Graph>(
          general_graph(watched.tape, general, watched.recipe.structure));
      lesson.recorded = true;
      lesson.entry = std::make_shared<Entry>(
          graph::Specialization{model, TORCH_VERSION, watched.call.input_names(), sizes,
                                general.guards, graph, hash(*graph)},
          why_record(entries, concrete, sizes));
    }
    lesson.entry = cache.add(lesson.entry);
    if (code) lesson.entry->vet(*code);
    if (!general.read_strides) {
      cache.add(std::make_shared<Derivation>(signature.state, watched.keys.context, lesson.entry,
                                             watched.tape, std::move(general), watched.recipe));
    }
  } else {
    lesson.entry = cache.add(lesson.entry);
  }
  if (disk != nullptr) disk->save(lesson.entry->specialization);
  cache.bind(watched.keys.binding,
             std::make_shared<Binding>(signature.state, lesson.entry, std::move(watched.tape),
                                       std::move(watched.recipe)));
  return lesson;
}

}  // namespace polytrace::runtime
