#include "runtime/learn.h"

#include <torch/headeronly/version.h>

#include <utility>

#include "log/log.h"
#include "trace/generalizer.h"

namespace polytrace::runtime {
namespace {

using Entries = std::vector<std::shared_ptr<Entry>>;

bool same_input_strides(const trace::Tape& a, const trace::Tape& b) {
  return std::ranges::equal(std::span(a.values).first(a.input_count),
                            std::span(b.values).first(b.input_count), {}, &trace::Value::strides,
                            &trace::Value::strides);
}

// Holds the guards derived for this very state and call against what the model has just done.
// Returns one that foresaw it, or null.
std::shared_ptr<Derivation> test_derivations(Cache& cache, const Coverage& coverage,
                                             const Watched& watched,
                                             std::span<const int64_t> sizes) {
  auto admitting = coverage.admitting(watched.keys.context, sizes);
  for (const auto& derivation : cache.derivations(watched.keys.context, sizes)) {
    if (std::ranges::count(admitting, derivation) == 0) admitting.push_back(derivation);
  }
  std::shared_ptr<Derivation> foreseen;
  for (const auto& derivation : admitting) {
    if (derivation->general.read_strides && !same_input_strides(derivation->tape, watched.tape)) {
      continue;
    }
    if (derivation->tape.answers() != watched.tape.answers()) continue;
    if (derivation->recipe.same_as(watched.recipe) &&
        same_program(instantiate(derivation->tape, derivation->general, sizes), watched.tape)) {
      if (!foreseen) foreseen = derivation;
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

Lesson learn(Cache& cache, store::Store* disk, const std::string& model, Watched watched) {
  const Signature& signature = watched.signature;
  const std::vector<int64_t> sizes = signature.inputs.sizes();
  graph::Graph concrete = concrete_graph(watched.tape, watched.recipe.structure);
  const Entries entries = cache.entries();
  const auto coverage = cache.coverage(watched.keys.coverage, watched.call);
  const auto foreseen = test_derivations(cache, *coverage, watched, sizes);
  const std::optional<uint64_t> code = watched.call.code_entered();

  Lesson lesson{find_confirmed(entries, concrete, sizes), coverage, foreseen};
  if (!lesson.entry && disk != nullptr) {
    if (auto stored = disk->find(model, TORCH_VERSION, concrete, sizes)) {
      lesson.entry = std::make_shared<Entry>(*std::move(stored),
                                             "it was needed before, and is taken from disk");
      lesson.from_disk = true;
    }
  }
  // An equal tape does not prove that no value was read: only a pass without data does.
  if (!lesson.entry || !code || !lesson.entry->is_vetted_for(*code) || !foreseen) {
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
      std::string origin = why_record(entries, concrete, sizes);
      auto graph = std::make_shared<const graph::Graph>(
          general_graph(watched.tape, general, std::move(concrete)));
      lesson.recorded = true;
      lesson.entry = std::make_shared<Entry>(
          graph::Specialization{model, TORCH_VERSION, watched.call.input_names(), sizes,
                                general.guards, graph, hash(*graph)},
          std::move(origin));
    }
    lesson.entry = cache.add(lesson.entry);
    if (code) lesson.entry->vet(*code);
    // Other code may have come to the same tape under other guards.
    if (!foreseen || !std::ranges::equal(general.guards, foreseen->general.guards, {},
                                         &guards::Guard::condition, &guards::Guard::condition)) {
      lesson.derivation =
          std::make_shared<Derivation>(signature.state, watched.keys.context, lesson.entry,
                                       watched.tape, std::move(general), watched.recipe);
    }
  } else {
    lesson.entry = cache.add(lesson.entry);
  }
  if (!lesson.derivation->general.read_strides) cache.add(lesson.derivation);
  coverage->confirm(lesson.derivation, sizes);
  if (disk != nullptr) disk->save(lesson.entry->specialization);
  cache.bind(watched.keys.binding,
             std::make_shared<Binding>(signature.state, lesson.entry, std::move(watched.tape),
                                       std::move(watched.recipe), coverage));
  return lesson;
}

}  // namespace polytrace::runtime
