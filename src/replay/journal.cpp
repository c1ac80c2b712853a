#include "replay/journal.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <mutex>

namespace polytrace::replay {

void Journal::before_writing(const at::Tensor& tensor) {
  if (written_.contains(tensor.unsafeGetTensorImpl())) return;
  // An expanded tensor may be filled, but not copied into.
  at::Tensor distinct = tensor;
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1)
      distinct = distinct.detach().narrow(dim, 0, 1);
  }
  written_.insert(distinct.unsafeGetTensorImpl());
  writes_.push_back({distinct, distinct.detach().clone()});
}

void Journal::before_drawing(const at::Generator& generator) {
  if (std::ranges::find(draws_, generator, &Draw::generator) != draws_.end()) return;
  at::Generator shared = generator;
  const std::scoped_lock lock(shared.mutex());
  draws_.push_back({shared, shared.get_state()});
}

void Journal::undo() {
  for (auto write = writes_.rbegin(); write != writes_.rend(); ++write) {
    // The one mode in which every tensor may be written, parameter or inference tensor.
    const c10::InferenceMode inference;
    write->tensor.copy_(write->before);
  }
  for (Draw& draw : draws_) {
    const std::scoped_lock lock(draw.generator.mutex());
    draw.generator.set_state(draw.state);
  }
  writes_.clear();
  written_.clear();
  draws_.clear();
}

}  // namespace polytrace::replay
