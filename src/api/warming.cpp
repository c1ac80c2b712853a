#include "api/warming.h"

#include "log/log.h"

namespace polytrace::api {

torchscript::Method method_of(std::string name, std::string model,
                              std::span<const std::shared_ptr<runtime::BranchSet>> branch_sets) {
  if (branch_sets.empty()) {
    throw std::runtime_error("there is nothing to export: no call of " + model +
                             " was recorded in the model's present "
                             "state. Call it without gradients first, or give inputs");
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

}  // namespace polytrace::api
