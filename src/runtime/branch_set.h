// All that is known of one state of a model and one set of other arguments: what an export holds.
#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <vector>

namespace polytrace::runtime {

struct Derivation;

struct Branch {
  std::shared_ptr<Derivation> derivation;
  std::set<std::vector<int64_t>> confirmed;  // the sizes at which the model was seen to take it
  bool only_confirmed = false;
};

// Lives as long as one of its bindings does. Safe from many threads.
class BranchSet {
 public:
  BranchSet(std::string key, std::vector<std::string> input_names);

  // Those of `context` whose guards admit `sizes`.
  std::vector<std::shared_ptr<Derivation>> admitting(const std::string& context,
                                                     std::span<const int64_t> sizes) const;
  void add(const std::shared_ptr<Derivation>& derivation);
  void confirm(const std::shared_ptr<Derivation>& derivation, const std::vector<int64_t>& sizes);
  // In the order of their recording. Throws std::length_error if there were too many to keep.
  std::vector<Branch> branches() const;

  const std::string key;
  const std::vector<std::string> input_names;

 private:
  Branch* branch_of(const std::shared_ptr<Derivation>& derivation);

  mutable std::mutex mutex_;
  std::vector<Branch> branches_;
  bool overflowed_ = false;
};

}  // namespace polytrace::runtime
