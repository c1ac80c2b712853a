#include "runtime/following.h"

#include <torch/headeronly/version.h>

#include <algorithm>

#include "log/first_line.h"
#include "log/log.h"
#include "passes/passes.h"
#include "runtime/verify.h"

namespace polytrace::runtime {

std::shared_ptr<const follow::Precedents> Following::known() {
  std::unique_lock lock(mutex_);
  if (precedents_) return precedents_;
  lock.unlock();
  auto stored = std::make_shared<const follow::Precedents>(
      disk_ != nullptr ? disk_->precedents(model_, TORCH_VERSION) : follow::Precedents());
  lock.lock();
  if (!precedents_) precedents_ = std::move(stored);
  return precedents_;
}

// With `exact`, a plan would run the very operations that were put off.
std::shared_ptr<const follow::Precedents> Following::precedents() {
  if (options_.exact || is_stopped_) return nullptr;
  auto all = known();
  return all->empty() ? nullptr : all;
}

bool Following::learn(const ir::Program& tape) {
  if (options_.exact || is_stopped_ || tape.has(ir::kCommunicates) ||
      passes::quantizes_activations(tape))
    return false;
  const auto before = known();
  auto after = std::make_shared<follow::Precedents>();
  if (before->size() < limits::kPrecedents) *after = *before;
  follow::learn(
      tape, [&](c10::Device device) { return plans_.executor.has_backend_for(device); }, *after);
  if (*after == *before) return false;
  // What another thread has learned meanwhile is learned again.
  const std::scoped_lock lock(mutex_);
  precedents_ = std::move(after);
  return true;
}

// A kind is kept among the precedents, with an outcome only if it quantizes.
bool Following::is_familiar(uint64_t kind) {
  const auto all = known();
  const auto found = all->find(kind);
  return found != all->end() && found->second.empty();
}

void Following::get_to_know(uint64_t kind, const ir::Program& tape) {
  const auto has_backend = [&](const ir::Value& value) {
    return plans_.executor.has_backend_for(value.device);
  };
  if (options_.exact || tape.has(ir::kCommunicates) ||
      std::ranges::none_of(tape.values, has_backend))
    return;
  const bool quantizes = passes::quantizes_activations(tape);
  if (quantizes ? !is_familiar(kind) : known()->contains(kind)) return;
  const std::scoped_lock lock(mutex_);
  auto after = std::make_shared<follow::Precedents>(*precedents_);
  (*after)[kind] = quantizes ? "quantizes" : "";
  precedents_ = std::move(after);
}

void Following::save(graph::Specialization specialization) {
  if (disk_ == nullptr) return;
  if (const auto all = precedents()) specialization.precedents = *all;
  disk_->save(specialization);
}

follow::Runner Following::runner(bool may_capture) {
  return std::bind_front(&Following::run, this, may_capture);
}

void Following::note(const follow::Follower& follower) {
  if (follower.put_off() == 0) return;
  ++calls_;
  put_off_ += follower.put_off();
  run_at_once_ += follower.run_at_once();
}

std::string Following::explain() const {
  if (calls_ == 0) return "";
  return c10::str("  calls followed: ", calls_.load(), ", with ", put_off_.load(), " of their ",
                  put_off_ + run_at_once_, " operations in a plan\n");
}

std::vector<c10::IValue> Following::run(bool may_capture, const ir::Program& program,
                                        const ir::Inputs& inputs, trace::Host* host) {
  replay::Journal unused;
  const replay::Run run{inputs, unused, host};
  std::vector<c10::IValue> outputs;
  try {
    outputs = plans_.executor.run(*plans_.for_segment(program, may_capture), run);
  } catch (const std::exception& error) {
    if (host != nullptr) host->check_interrupt();
    // If it is the model's error, this raises it as eager does.
    outputs = replay::Plan(program).run(run);
    log::warn(model_ +
              " is no longer followed, because polytrace failed: " + log::first_line(error.what()));
    is_stopped_ = true;
    return outputs;
  }
  if (!options_.verify) return outputs;
  const replay::Plan plain(program);
  std::vector<c10::IValue> eager = plain.run(run);
  for (size_t i = 0; i < outputs.size(); ++i) {
    verify_value(outputs[i], eager[i], options_, plain.coarsest_type(),
                 "a tensor of a followed call");
    if (eager[i].toTensor().strides().equals(program[program.outputs[i]].strides)) continue;
    throw VerificationError(c10::str("a tensor has strides ", program[program.outputs[i]].strides,
                                     " in a followed call and ", eager[i].toTensor().strides(),
                                     " in eager"));
  }
  return eager;
}

}  // namespace polytrace::runtime
