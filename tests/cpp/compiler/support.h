// Small programs, taped from a few lines of ATen.
#pragma once

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <functional>

#include "trace/recorder.h"

namespace polytrace::testing {

using at::Tensor;
using Model = std::function<Tensor(const Tensor&)>;

class AnyState final : public trace::Host {
 public:
  std::string locate() override { return {}; }
  bool may_hold(const Tensor& /*tensor*/) override { return true; }
  bool may_hold(const at::Generator& /*generator*/) override { return true; }
};

inline ir::Program tape_of(const Model& model, const Tensor& input) {
  const at::NoGradGuard no_grad;
  const ir::Inputs inputs{{input}, {}};
  AnyState host;
  trace::Recorder recorder(inputs, host);
  c10::IValue output;
  {
    const trace::Interception interception(recorder);
    output = model(input);
  }
  return std::move(recorder.finish({&output, 1}));
}

// An operator of someone else's, which hands back a copy.
inline Tensor unknown(const Tensor& x) {
  static const auto op = ir::find_operator("compiler_test::unknown").typed<Tensor(const Tensor&)>();
  return op.call(x);
}

}  // namespace polytrace::testing
