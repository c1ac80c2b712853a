#include "api/warming.h"

#include <c10/core/GradMode.h>

#include "log/log.h"
#include "torchscript/condition.h"
#include "torchscript/progress.h"
#include "torchscript/syntax.h"

namespace polytrace::api {

runtime::WatchResult settle(c10::function_ref<runtime::WatchResult()> watch) {
  const c10::NoGradGuard no_grad;
  runtime::WatchResult latest = watch();
  for (int made = 1; made < runtime::limits::kWatchesBeforeBackoff && latest.may_settle(); ++made) {
    latest = watch();
  }
  return latest;
}

std::vector<Hole> warm(const std::string& model, std::span<const Size> sizes,
                       c10::function_ref<runtime::WatchResult(Size)> watch, bool for_export) {
  torchscript::Progress progress("Warming " + model, sizes.size());
  std::vector<Hole> holes;
  std::shared_ptr<runtime::BranchSet> first;
  for (const Size& size : sizes) {
    const runtime::WatchResult found = settle([&] { return watch(size); });
    if (!first) first = found.update.branch_set;
    if (found.refusal) {
      holes.push_back({size, found.refusal->text()});
    } else if (for_export && found.update.branch_set != first) {
      holes.push_back({size,
                       "its arguments other than tensors differ from those at the first size, or "
                       "the model's state does, and a file can hold only one set"});
    }
    if (for_export && !holes.empty()) {
      throw std::runtime_error(c10::str(model, " cannot be exported for ",
                                        torchscript::size_name(size), ", because ",
                                        holes[0].reason));
    }
    progress.advance();
  }
  return holes;
}

torchscript::Method method_of(std::string name, std::string model,
                              std::span<const std::shared_ptr<runtime::BranchSet>> branch_sets) {
  if (branch_sets.empty()) {
    throw std::runtime_error("there is nothing to export: no call of " + model +
                             " was recorded in the model's present "
                             "state. Call it without gradients first, or give inputs and sizes");
  }
  if (branch_sets.size() > 1) {
    log::warn(model + " was also called with other numbers, flags or keywords; the file holds " +
              "only the calls that were made like the latest");
  }
  auto branches = branch_sets[0]->branches();
  for (const runtime::Branch& branch : branches) {
    if (branch.derivation->tape.has(ir::kCommunicates)) {
      throw std::runtime_error(model + " is sharded, and TorchScript would hold one rank's share " +
                               "alone. Export or trace it before sharding");
    }
  }
  return {std::move(name), std::move(model), branch_sets[0]->input_names, std::move(branches)};
}

std::string branch_between(const runtime::WatchResult& first, const runtime::WatchResult& second) {
  if (const auto& refusal = first.refusal ? first.refusal : second.refusal) {
    return "because " + refusal->text();
  }
  if (first.sizes.size() != second.sizes.size()) return "because its tensors differ in rank";
  const auto names = symbol_names(first.update.entry->specialization);
  std::vector<std::string> broken;
  for (const guards::Guard& guard : first.update.derivation->general.guards) {
    if (guards::first_broken({&guard, 1}, second.sizes) != nullptr) {
      broken.push_back("because the trace assumes " + guards::to_string(guard, names));
    }
  }
  return broken.empty() ? "though the model takes no other branch: the trace has baked in a number"
                        : torchscript::joined(broken, "\n  ");
}

}  // namespace polytrace::api
