// Which entries admit a call, and why the others do not.
#include <algorithm>
#include <iostream>

#include "describe.h"
#include "shapes.h"
#include "text.h"
#include "verbs.h"

namespace polytrace::cli {
namespace {

struct Verdict {
  const Stored* entry;
  std::string sizes;  // Empty if the inputs do not fit.
  std::optional<std::string> objection;
  const guards::Guard* broken = nullptr;
};

Verdict judge(const Stored& entry, const std::vector<Shape>& shapes) {
  const graph::Specialization& known = entry.specialization;
  Call call(known);
  for (const Shape& shape : shapes) {
    if (auto misfit = call.give(shape)) return {&entry, "", std::move(misfit)};
  }
  const std::vector<int64_t> sizes = call.sizes();
  Verdict verdict{&entry, describe_sizes(known, sizes)};
  verdict.broken = guards::first_broken(known.guards, sizes);
  if (verdict.broken != nullptr) {
    verdict.objection = "it needs " + to_string(*verdict.broken, symbol_names(known));
  } else if (!guards::admits(known.guards, sizes)) {
    verdict.objection = "it needs every size to be at least 1";
  }
  return verdict;
}

Json verdict_json(const Verdict& verdict) {
  const auto symbols = symbol_names(verdict.entry->specialization);
  return {{"id", verdict.entry->id_text()},
          {"serves", !verdict.objection},
          {"sizes", verdict.sizes.empty() ? Json() : Json(verdict.sizes)},
          {"reason", verdict.objection ? Json(*verdict.objection) : Json()},
          {"guard", verdict.broken != nullptr ? guard_json(*verdict.broken, symbols) : Json()}};
}

}  // namespace

void match(const Catalog& catalog, const std::string& model, const std::vector<std::string>& shapes,
           Output output) {
  const std::vector<Stored> entries = catalog.heads(model);
  const std::vector<Shape> given = parse_shapes(shapes, entries);
  std::vector<Verdict> verdicts;
  verdicts.reserve(entries.size());
  for (const Stored& entry : entries) verdicts.push_back(judge(entry, given));
  std::ranges::stable_partition(verdicts, [](const Verdict& one) { return !one.objection; });
  const bool served = !verdicts[0].objection;
  const std::string& name = entries[0].specialization.model;

  if (output == Output::Json) {
    Json all = Json::array();
    for (const Verdict& verdict : verdicts) all.push_back(verdict_json(verdict));
    return print_json({{"model", name},
                       {"match", served ? Json(verdicts[0].entry->id_text()) : Json()},
                       {"entries", std::move(all)}});
  }
  if (!served) std::cout << "No entry of " << printable(name) << " serves this call.\n";
  for (const Verdict& verdict : verdicts) {
    if (served && verdict.objection) break;
    std::cout << verdict.entry->id_text() << "  "
              << (served ? styled(kGreen, "serves") + " " : styled(kRed, "fails") + ": ")
              << printable(verdict.objection.value_or(verdict.sizes)) << '\n';
  }
}

}  // namespace polytrace::cli
