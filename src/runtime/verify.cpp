#include "runtime/verify.h"

#include <ATen/ops/allclose.h>
#include <ATen/ops/nan_to_num.h>

#include "polytrace/options.h"
#include "trace/refusal.h"

namespace polytrace::runtime {
namespace {

// Relative to the largest finite magnitude in eager's tensor.
double tolerance_for(const at::Tensor& tensor, const Options& options, c10::ScalarType coarsest) {
  if (options.precision != Precision::Full) return 0.25;
  // Eager itself is a few percent from the true result, and a replay rounds in other places.
  if (coarsest == at::kBFloat16) return 8e-2;
  // cuDNN rounds float32 to TF32 by default, and its choice of algorithm depends on the layout.
  return coarsest == at::kHalf || tensor.element_size() < 4 ||
                 (options.fast_cuda && tensor.is_cuda())
             ? 2e-2
             : 1e-4;
}

}  // namespace

void verify_value(const c10::IValue& got, const c10::IValue& want, const Options& options,
                  c10::ScalarType coarsest, const std::string& what) {
  if (ir::same_constant(got, want)) return;
  if (!got.isTensor() || !want.isTensor()) {
    throw VerificationError(c10::str(what, " is ", got, " in the replay and ", want, " in eager"));
  }
  const at::Tensor& a = got.toTensor();
  const at::Tensor& b = want.toTensor();
  if (a.sizes() != b.sizes() || a.dtype() != b.dtype()) {
    throw VerificationError(c10::str(what, " is ", a.dtype(), a.sizes(), " in the replay and ",
                                     b.dtype(), b.sizes(), " in eager"));
  }
  const auto wide = b.is_complex() ? at::kComplexDouble : at::kDouble;
  const auto largest = [](const at::Tensor& tensor) {
    return at::nan_to_num(tensor.abs(), 0, 0, 0).max().item<double>();
  };
  const at::Tensor wide_a = a.cpu().to(wide);
  const at::Tensor wide_b = b.cpu().to(wide);
  const bool rounds = !options.exact && (b.is_floating_point() || b.is_complex());
  const double allowed = rounds ? tolerance_for(b, options, coarsest) * largest(wide_b) : 0;
  if (rounds && at::allclose(wide_a, wide_b, 0, allowed, /*equal_nan=*/true)) return;
  throw VerificationError(c10::str(what, " differs from eager's by up to ",
                                   largest(wide_a.sub(wide_b)), ", or in a NaN or infinity, where ",
                                   allowed, " is allowed"));
}

void check_verifiable(const trace::Tape& tape) {
  if (!tape.has(ir::kCommunicates)) return;
  throw trace::Refused(trace::Reason::UnsupportedOperation,
                       "verify would run a sharded model twice on this rank alone");
}

void verify(Call& call, const Recipe& recipe, std::vector<c10::IValue> replayed,
            replay::Journal& journal, const Options& options, c10::ScalarType coarsest) {
  for (c10::IValue& output : replayed) {
    if (output.isTensor()) output = output.toTensor().detach().clone();
  }
  std::vector<std::pair<at::Tensor, at::Tensor>> written;
  for (const auto& write : journal.writes()) {
    written.emplace_back(write.tensor.detach().clone(), write.tensor.detach());
  }
  journal.undo();

  call.run();
  Outcome eager;
  try {
    eager = call.outcome(/*to_keep=*/false);
  } catch (const trace::Refused& refused) {
    throw VerificationError(std::string("eager's result has no replay: ") + refused.what());
  }
  if (!eager.recipe.same_as(recipe)) {
    throw VerificationError("the replay returns " + recipe.structure + " and eager returns " +
                            eager.recipe.structure);
  }
  for (size_t i = 0; i < replayed.size(); ++i) {
    verify_value(replayed[i], eager.outputs[i], options, coarsest, c10::str("output ", i));
  }
  for (const auto& [got, want] : written)
    verify_value(got, want, options, coarsest, "a tensor written in place");
}

}  // namespace polytrace::runtime
