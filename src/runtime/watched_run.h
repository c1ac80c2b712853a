// One run of the model's code that is taped, and followed where there are precedents.
#pragma once

#include "follow/follower.h"
#include "follow/symbolic_run.h"
#include "runtime/cache_update.h"
#include "runtime/following.h"

namespace polytrace::runtime {

class WatchedRun {
 public:
  enum class Sizes : uint8_t {
    Plain,     // a pass without data may find the guards afterwards
    Known,     // plain too, and the guards are there already or are done without
    Symbolic,  // the run finds them itself
    Pinned,    // the same, for code that cannot take a symbolic number
  };
  struct Manner {
    std::shared_ptr<const follow::Precedents> precedents;
    Sizes sizes = Sizes::Plain;
  };

  WatchedRun(Call& call, const ir::Inputs& inputs, Following& following, Manner given);
  ~WatchedRun();
  WatchedRun(const WatchedRun&) = delete;
  WatchedRun& operator=(const WatchedRun&) = delete;

  // Lets the model's errors through. False if it has failed on a symbolic size, and been undone.
  bool run();
  // Throws trace::Refused.
  Watched finish(const Signature& signature, const Keys& keys);

  // As far as it could be taped.
  const trace::Tape& tape() { return recorder_.tape(); }
  bool has_followed() const { return follower_ && follower_->put_off() > follower_->run_at_once(); }
  bool lacked_precedents() const { return !follower_ || follower_->lacked_precedents(); }

  // Its sizes turn out Known where a C++ call cannot find guards after all.
  Manner manner;

 private:
  trace::Interceptor& taper();
  void give_plain_result();

  Call& call_;
  Following& following_;
  const uint64_t kind_;
  trace::Recorder recorder_;
  std::optional<follow::Follower> follower_;
  std::optional<follow::SymbolicRun> symbolic_;
  std::vector<c10::IValue> symbolic_outputs_;
};

}  // namespace polytrace::runtime
