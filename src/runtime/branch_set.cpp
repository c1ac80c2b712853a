#include "runtime/branch_set.h"

#include <algorithm>
#include <utility>

#include "runtime/cache.h"

namespace polytrace::runtime {

BranchSet::BranchSet(std::string key, std::vector<std::string> input_names)
    : key(std::move(key)), input_names(std::move(input_names)) {}

std::vector<std::shared_ptr<Derivation>> BranchSet::admitting(
    const std::string& context, std::span<const int64_t> sizes) const {
  std::vector<std::shared_ptr<Derivation>> found;
  const std::scoped_lock lock(mutex_);
  for (const Branch& branch : branches_) {
    const Derivation& derivation = *branch.derivation;
    if (derivation.context == context && guards::admits(derivation.general.guards, sizes)) {
      found.push_back(branch.derivation);
    }
  }
  return found;
}

Branch* BranchSet::branch_of(const std::shared_ptr<Derivation>& derivation) {
  const auto found = std::ranges::find(branches_, derivation, &Branch::derivation);
  if (found != branches_.end()) return &*found;
  overflowed_ = branches_.size() == limits::kSpecializations;
  return overflowed_ ? nullptr : &branches_.emplace_back(Branch{derivation});
}

void BranchSet::add(const std::shared_ptr<Derivation>& derivation) {
  const std::scoped_lock lock(mutex_);
  branch_of(derivation);
}

void BranchSet::confirm(const std::shared_ptr<Derivation>& derivation,
                        const std::vector<int64_t>& sizes) {
  const std::scoped_lock lock(mutex_);
  Branch* branch = branch_of(derivation);
  if (branch != nullptr && branch->confirmed.size() < limits::kConfirmedSizes) {
    branch->confirmed.insert(sizes);
  }
}

std::vector<Branch> BranchSet::branches() const {
  std::unique_lock lock(mutex_);
  if (overflowed_) {
    throw std::length_error(c10::str("the model has needed more than ", limits::kSpecializations,
                                     " specializations, which is the most that a file holds"));
  }
  std::vector<Branch> branches = branches_;
  lock.unlock();
  // Guards derived later are also wrong if they claim a size at which the model did otherwise.
  for (Branch& branch : branches) {
    const Derivation& own = *branch.derivation;
    const auto claims = [&](const auto& sizes) {
      return guards::admits(own.general.guards, sizes);
    };
    branch.only_confirmed =
        own.contradicted || std::ranges::any_of(branches, [&](const Branch& other) {
          return other.derivation->contradicted && std::ranges::any_of(other.confirmed, claims);
        });
  }
  return branches;
}

}  // namespace polytrace::runtime
