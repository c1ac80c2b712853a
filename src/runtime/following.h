// What one wrapped function's followed calls share, such as precedents. Safe from many threads.
#pragma once

#include <atomic>
#include <mutex>

#include "follow/follower.h"
#include "runtime/plans.h"
#include "store/store.h"

namespace polytrace::runtime {

class Following {
 public:
  // `disk` may be null.
  Following(const Options& options, Plans& plans, store::Store* disk, const std::string& model)
      : options_(options), plans_(plans), disk_(disk), model_(model) {}

  // Null if nothing can be put off. The first use reads those on disk.
  std::shared_ptr<const follow::Precedents> precedents();
  // Returns whether anything was new.
  bool learn(const ir::Program& tape);
  // Whether a model of this kind has been seen whole, and never quantized its activations.
  bool is_familiar(uint64_t kind);
  void get_to_know(uint64_t kind, const ir::Program& tape);
  // Puts it on disk together with the precedents.
  void save(graph::Specialization specialization);

  // `may_capture` is for calls that will never have a binding.
  follow::Runner runner(bool may_capture);
  // Once its call is over.
  void note(const follow::Follower& follower);
  // Empty unless a call was followed.
  std::string explain() const;

 private:
  std::shared_ptr<const follow::Precedents> known();
  std::vector<c10::IValue> run(bool may_capture, const ir::Program& program,
                               const ir::Inputs& inputs, trace::Host* host);

  const Options& options_;
  Plans& plans_;
  store::Store* const disk_;
  const std::string& model_;
  std::atomic<bool> is_stopped_ = false;
  std::atomic<int64_t> calls_ = 0;
  std::atomic<int64_t> put_off_ = 0;
  std::atomic<int64_t> run_at_once_ = 0;
  std::mutex mutex_;
  std::shared_ptr<const follow::Precedents> precedents_;  // null until the disk has been read
};

}  // namespace polytrace::runtime
