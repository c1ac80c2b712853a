// Tells which sizes are too large to run, and watches the model at one without its arithmetic.
//
// The inputs are given a dispatch key of their own, which passes to all that is computed from them.
// An operation on such tensors whose result a precedent foresees gets memory that is never touched.
// So the tape has the sizes and strides of a real run, and what does not depend on the inputs, and
// might be kept by the model, has its real values.
#pragma once

#include "follow/precedents.h"
#include "sweeping/model.h"

namespace polytrace::sweeping {

// A call is huge if one of its tensors, or one attention's scores, has more elements.
inline constexpr double kMostElements = 1 << 28;

// What the runs so far foretell. `symbols` starts with the sizes of a call's tensors.
class Forecast {
 public:
  void learn(const std::shared_ptr<runtime::Derivation>& derivation, bool was_without_data);
  bool is_huge(std::span<const int64_t> symbols) const;
  // Throws std::runtime_error if something huge would have to be computed after all.
  runtime::WatchResult watch_without_data(const Model& model, const Size& size,
                                          std::span<const int64_t> symbols) const;

 private:
  std::vector<std::shared_ptr<runtime::Derivation>> derivations_;
  follow::Precedents precedents_;
};

}  // namespace polytrace::sweeping
