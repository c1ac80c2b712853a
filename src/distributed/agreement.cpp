// Shares make a whole only if every rank has the same input and a share of the same weights. Before
// each gather a split layer has the ranks compare both:
//
//   polytrace::compare_ranks(Tensor[] inputs, int dim, Any steps, str weights, str[] groups,
//                            Device device, str layer)
//
// It raises on every rank of `groups` or on none, and leaves them in step. `inputs` holds the
// layer's input, whose channels lie along `dim`, or nothing if that may differ. `weights` is their
// digest.
//
// A replay may never compute the input. `steps` is then a list of the operations that lead to it
// from `inputs[0]`, each a tuple (name, overload, arguments, positions of the next `inputs` among
// those). They run only if the ranks' bits differ.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/TensorOperators.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/where.h>
#include <torch/library.h>

#include <algorithm>
#include <random>
#include <torch/csrc/distributed/c10d/GroupRegistry.hpp>

#include "distributed/ranks.h"
#include "graph/hasher.h"

namespace polytrace::distributed {
namespace {

constexpr int64_t kProjections = 4;
constexpr int64_t kHashedBlockBytes = 1 << 20;

// NOLINTNEXTLINE(performance-enum-size): it is sent as a word
enum class Difference : uint64_t { None, Weights, Inputs };

// What a rank first tells the others.
struct Summary {
  uint64_t weights, input_bits;
  double tolerance;
  Difference found;  // in an earlier group, whose ranks are not all in this one
};

// A few fixed mixtures of the channels at each position, whatever the strides: [batch, 4, rest].
at::Tensor sketch_of(const at::Tensor& input, int64_t dim) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  const at::NoTF32Guard no_tf32;
  const at::IntArrayRef sizes = input.sizes();
  const int64_t before = c10::multiply_integers(sizes.slice(0, dim));
  const int64_t after = c10::multiply_integers(sizes.slice(dim + 1));
  const at::Tensor wide = input.to(c10::promoteTypes(input.scalar_type(), at::kFloat));
  const at::Tensor columns = after == 1 ? wide.reshape({1, before, sizes[dim]}).mT()
                                        : wide.reshape({before, sizes[dim], after});

  const at::Tensor mixtures = at::empty({1, kProjections, sizes[dim]}, at::kFloat);
  std::mt19937 same_everywhere;  // NOLINT(bugprone-random-generator-seed)
  std::generate_n(mixtures.mutable_data_ptr<float>(), mixtures.numel(),
                  [&] { return static_cast<float>(same_everywhere()) * 0x1p-31F - 1; });
  return at::bmm(mixtures.to(wide.options()).expand({columns.size(0), -1, -1}), columns);
}

// Each position is judged by its own magnitude and the mean one, so that an outlier hides nothing.
bool are_close(const at::Tensor& first, const at::Tensor& other, double tolerance) {
  if (first.numel() == 0) return true;
  const at::Tensor finite = first.isfinite();
  const at::Tensor magnitudes = at::where(finite, first, 0).abs();
  const at::Tensor allowed = (magnitudes.amax(1, /*keepdim=*/true) + magnitudes.mean()) * tolerance;
  return at::where(finite, (first - other).abs() <= allowed, ~other.isfinite()).all().item<bool>();
}

// Several times what replaying changes between two split layers.
double tolerance_for(const at::Tensor& input) {
  const c10::DeviceType device = input.device().type();
  switch (at::autocast::is_autocast_enabled(device) ? at::autocast::get_autocast_dtype(device)
                                                    : input.scalar_type()) {
    case at::kBFloat16:
      return 3e-2;
    case at::kHalf:
      return 4e-3;
    default:
      return 1e-4;
  }
}

void add_bits(graph::Hasher& hasher, const at::Tensor& tensor) {
  const at::Tensor plain = tensor.resolve_conj().resolve_neg().cpu();
  const at::Tensor dense = plain.is_non_overlapping_and_dense() ? plain : plain.contiguous();
  const std::string_view bytes(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
  std::vector<uint64_t> blocks(bytes.size() / kHashedBlockBytes + 1);
  at::parallel_for(0, std::ssize(blocks), 1, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      blocks[i] = graph::hash_bytes(bytes.substr(i * kHashedBlockBytes, kHashedBlockBytes));
    }
  });
  hasher.add(c10::str(dense.scalar_type(), dense.sizes(), dense.strides()));
  for (const uint64_t block : blocks) hasher.add(block);
}

class LayerInput {
 public:
  LayerInput(std::vector<at::Tensor> sources, int64_t dim, c10::IValue steps)
      : sources_(std::move(sources)), dim_(dim), steps_(std::move(steps)) {}

  bool is_given() const { return !sources_.empty(); }
  double tolerance() const { return is_given() ? tolerance_for(sources_[0]) : 0; }

  uint64_t hash_of_bits() const {
    graph::Hasher hasher;
    hasher.add(c10::str(steps_));
    for (const at::Tensor& source : sources_) {
      // Only a sketch is worth fetching from a device.
      add_bits(hasher,
               source.is_cpu() ? source : sketch_of(source, std::min(dim_, source.dim() - 1)));
    }
    return hasher.digest();
  }

  bool is_close_on_all(const Seat& seat, double tolerance) const {
    const at::Tensor input = compute();
    const at::Tensor own = sketch_of(input, dim_);
    const at::Tensor all = collect(seat, own, input.sizes());
    return std::ranges::all_of(all.slice(0, 1).unbind(), [&](const at::Tensor& other) {
      return are_close(all[0], other, tolerance);
    });
  }

 private:
  at::Tensor compute() const {
    auto next = sources_.begin();
    at::Tensor value = *next++;
    if (steps_.isNone()) return value;
    for (const c10::IValue& step : steps_.toListRef()) {
      const auto& parts = step.toTupleRef().elements();
      torch::jit::Stack stack = parts[2].toListRef().vec();
      stack[0] = std::move(value);
      for (const int64_t position : parts[3].toIntVector()) stack[position] = *next++;
      c10::Dispatcher::singleton()
          .findSchemaOrThrow(parts[0].toStringRef().c_str(), parts[1].toStringRef().c_str())
          .callBoxed(stack);
      value = stack[0].toTensor();
    }
    return value;
  }

  std::vector<at::Tensor> sources_;
  int64_t dim_;
  c10::IValue steps_;
};

// Every rank of the group comes to the same answer.
Difference difference_in(const Seat& seat, Summary own, const LayerInput& input,
                         c10::Device device) {
  const at::Tensor bytes = at::from_blob(&own, {sizeof own}, at::kByte).to(device);
  const at::Tensor all = collect(seat, bytes, bytes.sizes()).cpu();
  bool same_bits = true;
  for (const Summary& other :
       std::span(static_cast<const Summary*>(all.const_data_ptr()), seat.ranks)) {
    if (other.weights != own.weights) return Difference::Weights;
    same_bits = same_bits && other.input_bits == own.input_bits;
    own.tolerance = std::max(own.tolerance, other.tolerance);
    if (other.found != Difference::None) own.found = other.found;
  }
  if (own.found != Difference::None || same_bits) return own.found;
  return input.is_close_on_all(seat, own.tolerance) ? Difference::None : Difference::Inputs;
}

void compare_ranks(const c10::OperatorHandle& /*op*/, torch::jit::Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  enum : uint8_t { kInputs, kDim, kSteps, kWeights, kGroups, kDevice, kLayer, kCount };
  const std::vector<c10::IValue> arguments = torch::jit::pop(*stack, kCount);
  const LayerInput input(arguments[kInputs].toTensorVector(), arguments[kDim].toInt(),
                         arguments[kSteps]);
  const std::string& layer = arguments[kLayer].toStringRef();

  graph::Hasher weights;
  weights.add(arguments[kWeights].toStringRef());
  weights.add(static_cast<uint64_t>(input.is_given()));  // which depends on how they were split
  Summary own{weights.digest(), input.hash_of_bits(), input.tolerance(), Difference::None};
  for (const c10::IValue& name : arguments[kGroups].toListRef()) {
    const auto group = c10d::resolve_process_group(name.toStringRef());
    own.found = difference_in({name.toStringRef(), group->getRank(), group->getSize(), layer}, own,
                              input, arguments[kDevice].toDevice());
  }
  if (own.found == Difference::Weights) {
    throw std::runtime_error("the ranks hold shares of different weights for " + layer +
                             ". Seed them alike before building the model, or call load_weights "
                             "with the same checkpoint on each");
  }
  if (own.found == Difference::Inputs) {
    throw std::runtime_error("the ranks have different inputs at the split layer " + layer +
                             ". Give every rank the same inputs and the same model, and seed "
                             "their random numbers alike");
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(polytrace, library) {
  library.def(
      "compare_ranks(Tensor[] inputs, int dim, Any steps, str weights, str[] groups, "
      "Device device, str layer) -> ()");
  library.impl("compare_ranks",
               torch::dispatch(c10::DispatchKey::CompositeExplicitAutograd,
                               torch::CppFunction::makeFromBoxedFunction<&compare_ranks>()));
}

}  // namespace polytrace::distributed
