// Autocast keeps the cast of a parameter until its outermost block ends, even if the parameter is
// written meanwhile. A followed call takes each such cast when eager would. A replay uses the
// caller's cache, and none in a block that the model opens, so any other use is refused.
#pragma once

#include <optional>
#include <span>
#include <unordered_set>

#include "trace/refusal.h"
#include "trace/tape.h"

namespace polytrace::trace {

// What the modes leave out. Made of single bytes, as they are.
struct AutocastBlock {
  bool is_open = false;  // though it may switch autocast off
  bool has_cache = false;

  static AutocastBlock current();
};

// Whether autocast is on for it, and it is of the kind whose casts are kept.
bool is_cacheable(const at::Tensor& tensor);
// Whether such a cast would be kept in the present modes.
bool autocast_keeps_casts();
// What autocast gives an operation in its place.
at::Tensor cached_cast(const at::Tensor& tensor);

enum class Casts : uint8_t { Nothing, ItsArguments, Unknown };
// What autocast does to an operation that it is on for, going by its result.
Casts casts_of(const Node& node, const Metadata& result);

// While it lives, autocast casts anew each time.
class WithoutAutocastCache {
 public:
  WithoutAutocastCache();
  ~WithoutAutocastCache();
  WithoutAutocastCache(const WithoutAutocastCache&) = delete;
  WithoutAutocastCache& operator=(const WithoutAutocastCache&) = delete;

 private:
  const bool had_cache_;
};

// How one run uses the cache.
class AutocastCacheUse {
 public:
  AutocastCacheUse();

  // Before an operation, and after it.
  void note_arguments(const Node& node, std::span<const c10::IValue> arguments);
  void note_results(const Tape& tape, const Node& node);
  // Why a replay could meet other casts than eager, once the run is over.
  std::optional<Refusal> refusal(const Tape& tape) const;

 private:
  const AutocastBlock callers_ = AutocastBlock::current();
  std::optional<WeakTensor> witness_;       // an entry of the caller's cache
  c10::SmallVector<ValueId, 2> cacheable_;  // among the latest operation's arguments
  std::unordered_set<ValueId> cached_memory_;
  const char* difference_ = nullptr;
};

}  // namespace polytrace::trace
