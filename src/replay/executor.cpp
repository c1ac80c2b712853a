#include "replay/executor.h"

#include <c10/util/ScopeExit.h>

#include "backends/cpu/arena.h"
#include "backends/cpu/backend.h"
#include "backends/cuda/backend.h"
#include "backends/cuda/driver.h"
#include "passes/passes.h"

namespace polytrace::replay {
namespace {

constexpr size_t kMostCaptures = 16;              // for each function
constexpr double kCapturesShareOfMemory = 0.125;  // of each device
// The arena is shared by the whole process.
constexpr size_t kIdleArenaBytes = size_t{2} << 30;
constexpr size_t kArenaBytesBesideEager = size_t{16} << 20;

}  // namespace

Executor::Executor(const Options& options)
    : options_(options), captures_(kMostCaptures, kCapturesShareOfMemory) {}

const ops::Backend* Executor::backend_of(c10::Device device) const {
  if (options_.fast_cuda && cuda::driver_for(device) != nullptr) return &cuda::backend();
  return device.is_cpu() ? &cpu::backend() : nullptr;
}

std::shared_ptr<const Executable> Executor::compile(ir::Program tape) {
  tape.feeds_unknown_code |= keeps_bits_;
  std::vector<std::string> rewrites =
      passes::optimize(tape, options_, [&](c10::Device device) { return backend_of(device); });
  return std::make_shared<Executable>(std::make_shared<Plan>(std::move(tape)), std::move(rewrites));
}

std::shared_ptr<const Executable> Executor::with_capture(Executable executable) {
  if (options_.fast_cuda) executable.slot = captures_.admit(*executable.plan);
  return std::make_shared<Executable>(std::move(executable));
}

std::vector<c10::IValue> Executor::run(const Executable& executable, const Run& run) {
  const auto trim = c10::make_scope_exit([] { cpu::trim_arena(kIdleArenaBytes); });
  return executable.slot ? captures_.run(executable.slot, run) : executable.plan->run(run);
}

void Executor::add_user() { captures_.allow_more(kMostCaptures); }

void Executor::make_room() { cpu::trim_arena(kArenaBytesBesideEager); }

}  // namespace polytrace::replay
