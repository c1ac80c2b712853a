#include "replay/capture_cache.h"

#include <algorithm>

#include "log/first_line.h"
#include "log/log.h"
#include "replay/captured.h"

namespace polytrace::replay {
namespace {

// A graph that is lost before this many launches was not worth capturing, so its plan waits twice
// as long as the last time. Sizes or weights that keep changing then cost few captures.
constexpr int64_t kLaunchesToPayOff = 8;
constexpr int64_t kLongestWait = 1024;
constexpr size_t kMostObstacles = 8;

}  // namespace

struct CaptureCache::Slot {
  const Plan& plan;
  const Capturable part;
  const c10::Device device;
  cuda::Driver& driver;

  std::unique_ptr<Captured> graph;
  Captured::Premises premises;
  std::shared_ptr<const int> token;
  int64_t last_use = 0;
  int64_t launches = 0;
  int64_t gap = 0;
  int64_t wait = 0;  // replays until the next capture
  bool given_up = false;

  void release() {
    graph.reset();
    token.reset();
  }

  void evict() {
    release();
    gap = launches >= kLaunchesToPayOff ? 0 : std::min(2 * gap + 1, kLongestWait);
    wait = gap;
    launches = 0;
  }
};

std::shared_ptr<CaptureCache::Slot> CaptureCache::admit(const Plan& plan) {
  const auto& values = plan.program().values;
  for (auto value = values.rbegin(); value != values.rend(); ++value) {
    cuda::Driver* driver = cuda::driver_for(value->device);
    if (driver == nullptr) continue;
    Capturable part = find_capturable(plan.program(), value->device);
    if (part.obstacle.empty()) {
      return std::make_shared<Slot>(plan, std::move(part), value->device, *driver);
    }
    note_obstacle(part.obstacle);
    break;
  }
  return nullptr;
}

std::vector<c10::IValue> CaptureCache::run(const std::shared_ptr<Slot>& slot, const Run& run) {
  const Plan& plan = slot->plan;
  const Capturable& part = slot->part;
  if (slot->driver.is_capturing(slot->device)) return plan.run(run);

  Plan::Registers registers = plan.start(run.inputs);
  plan.run_nodes(0, part.first, registers, run);
  std::vector<at::Tensor> arguments;
  arguments.reserve(part.arguments.size());
  for (const ir::ValueId id : part.arguments) arguments.push_back(registers[id]);
  Captured::Premises premises = Captured::premises_of(plan, part, registers);

  std::unique_lock lock(mutex_);
  if (slot->graph && slot->premises != premises) slot->evict();
  if (slot->graph) {
    std::vector<at::Tensor> results = slot->graph->launch(arguments);
    slot->last_use = ++clock_;
    ++slot->launches;
    ++launches_;
    lock.unlock();
    for (size_t i = 0; i < results.size(); ++i) registers[part.results[i]] = std::move(results[i]);
    return plan.finish(registers, run);
  }
  const bool is_due = !slot->given_up && slot->wait-- <= 0;
  lock.unlock();

  // This run is the call, so a capture that fails costs only time.
  plan.run_nodes(part.first, plan.program().nodes.size(), registers, run);
  if (is_due) {
    lock.lock();
    if (!slot->graph) {
      slot->premises = std::move(premises);
      capture(slot, arguments, registers);
    }
    lock.unlock();
  }
  return plan.finish(registers, run);
}

void CaptureCache::capture(const std::shared_ptr<Slot>& slot, std::span<const at::Tensor> arguments,
                           const Plan::Registers& weights) {
  std::vector<std::shared_ptr<Slot>> others = holders();
  const bool is_first = pools_[slot->device].expired();
  size_t bytes = 0;
  try {
    auto pool = pools_[slot->device].lock();
    if (!pool) pools_[slot->device] = pool = slot->driver.make_pool(slot->device);
    auto graph = std::make_unique<Captured>(pool, slot->plan, slot->part, arguments, weights);
    bytes = pool->bytes() + graph->bytes();
    slot->graph = std::move(graph);
  } catch (const std::exception& error) {
    note_obstacle("capturing failed: " + log::first_line(error.what()));
    slot->given_up = true;
    return;
  }
  ++captures_;
  slot->token = token_;
  slot->last_use = ++clock_;
  if (others.size() >= most_graphs_) {
    others.back()->evict();
    others.pop_back();
  }
  slots_.assign(others.begin(), others.end());
  slots_.push_back(slot);

  std::erase_if(others, [&](const auto& other) { return other->device != slot->device; });
  for (const auto& other : others) bytes += other->graph->bytes();
  const auto memory = static_cast<double>(slot->driver.memory_bytes(slot->device));
  if (static_cast<double>(bytes) <= share_of_memory_ * memory) return;
  // A pool gives nothing back until all of its graphs are gone. Those still in use return at once,
  // and the newcomer waits, so that sizes that do not fit together do not keep displacing each
  // other.
  for (const auto& other : others) other->release();
  slot->evict();
  slot->given_up = is_first;
  if (slot->given_up) note_obstacle("its graph would take too much of the device's memory");
}

std::vector<std::shared_ptr<CaptureCache::Slot>> CaptureCache::holders() {
  std::vector<std::shared_ptr<Slot>> found;
  for (const auto& known : slots_) {
    if (auto slot = known.lock(); slot && slot->graph) found.push_back(std::move(slot));
  }
  std::ranges::sort(found, std::greater(), &Slot::last_use);
  return found;
}

void CaptureCache::note_obstacle(std::string_view obstacle) {
  log::debug(c10::str("a plan is replayed without a CUDA graph because ", obstacle));
  const std::scoped_lock lock(obstacles_mutex_);
  if (obstacles_.size() < kMostObstacles) obstacles_.emplace(obstacle);
}

std::string CaptureCache::explain() const {
  const std::scoped_lock lock(obstacles_mutex_);
  if (captures_ == 0 && obstacles_.empty()) return "";
  std::string text = c10::str("  CUDA graphs: ", token_.use_count() - 1, " held, ",
                              captures_.load(), " captured, ", launches_.load(), " launched\n");
  for (const std::string& obstacle : obstacles_)
    text += "    not captured because " + obstacle + "\n";
  return text;
}

}  // namespace polytrace::replay
