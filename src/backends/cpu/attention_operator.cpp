#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <cmath>

#include "backends/cpu/arena.h"
#include "backends/cpu/attention.h"
#include "backends/cpu/operands.h"
#include "backends/cpu/operators.h"
#include "backends/cpu/processor.h"
#include "ops/references.h"

namespace polytrace::cpu::operators {
namespace {

HeadRows head_rows(const at::Tensor& tensor) {
  return {source_of(tensor), tensor.stride(0), tensor.stride(1), tensor.stride(2), tensor.size(2)};
}

class Parts {
 public:
  Parts(at::TensorList parts, int64_t batch, const char* name) {
    TORCH_CHECK(!parts.empty(), "polytrace: attention needs ", name);
    for (const at::Tensor& part : parts) {
      check_operand(part, name, 4);
      TORCH_CHECK(part.sizes().equals({batch, parts[0].size(1), part.size(2), parts[0].size(3)}),
                  "polytrace: ", name, " of ", part.sizes(), " do not fit the others");
      rows_.push_back(head_rows(tensors.emplace_back(with_dense_rows(part))));
      length_ += part.size(2);
    }
  }

  [[nodiscard]] Sequence sequence() const {
    return {{rows_.data(), rows_.size()}, tensors[0].size(1), length_, tensors[0].size(3)};
  }

  c10::SmallVector<at::Tensor, 2> tensors;

 private:
  c10::SmallVector<HeadRows, 2> rows_;
  int64_t length_ = 0;
};

}  // namespace

at::Tensor attention(at::TensorList queries, at::TensorList keys, at::TensorList values,
                     std::optional<double> scale, bool unfused, const OptionalTensor& mask,
                     bool causal) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const int64_t batch = queries.at(0).size(0);
  const Parts query(queries, batch, "queries");
  const Parts key(keys, batch, "keys");
  const Parts value(values, batch, "values");
  Attention work{batch, query.sequence(), key.sequence(), value.sequence()};
  const int64_t heads = work.queries.heads;
  const int64_t length = work.queries.length;
  const int64_t width = work.values.width;
  TORCH_CHECK(heads % work.keys.heads == 0 && work.keys.heads == work.values.heads &&
                  work.keys.width == work.queries.width && work.keys.length == work.values.length &&
                  !(mask && causal),
              "polytrace: queries of ", queries[0].sizes(), " cannot attend to keys of ",
              keys[0].sizes(), " and values of ", values[0].sizes());
  at::Tensor bias;
  if (mask) {
    bias = with_dense_rows(mask->expand(with_last_size(*mask, work.keys.length)))
               .expand({batch, heads, length, work.keys.length});
    work.mask = head_rows(bias);
  }
  at::Tensor output =
      arena_empty({batch, heads, length, width}, {length * heads * width, width, heads * width, 1},
                  queries[0].scalar_type());
  work.scale = scale.value_or(1 / std::sqrt(static_cast<double>(work.queries.width)));
  work.output = target_of(output);
  work.causal = causal;
  // PyTorch's fused kernel rounds the weights too, and its other one does not.
  const bool eager_rounds = !unfused && width == work.keys.width &&
                            (!mask || mask->dim() % 2 == 0) &&
                            at::globalContext().userEnabledFlashSDP();
  const auto is_narrow = [](at::TensorList parts) {
    return std::ranges::all_of(
        parts, [](const auto& part) { return part.scalar_type() == at::kBFloat16; });
  };
  work.in_pairs = processor().bfloat16_pairs && eager_rounds && width % 2 == 0 &&
                  is_narrow(queries) && is_narrow(keys) && is_narrow(values);
  // PyTorch has its own rules for infinite scores.
  if (attend(work)) return output;
  return ops::attention(query.tensors, key.tensors, value.tensors, scale, unfused, mask, causal);
}

}  // namespace polytrace::cpu::operators
