#include "backends/cpu/operands.h"

#include <ATen/core/LegacyTypeDispatch.h>

#include "backends/cpu/arena.h"
#include "backends/cpu/pointwise.h"
#include "ops/element_of.h"

namespace polytrace::cpu::operators {

at::DimVector dense_strides(at::IntArrayRef sizes, int64_t innermost) {
  at::DimVector strides(sizes.size(), 1);
  int64_t stride = sizes[innermost];
  for (int64_t dim = std::ssize(sizes) - 1; dim >= 0; --dim) {
    if (dim == innermost) continue;
    strides[dim] = stride;
    stride *= sizes[dim];
  }
  return strides;
}

at::Tensor dense_empty(at::IntArrayRef sizes, int64_t innermost, at::ScalarType dtype) {
  return arena_empty(sizes, dense_strides(sizes, innermost), dtype);
}

bool is_dense(const at::Tensor& tensor, int64_t innermost) {
  if (tensor.is_neg() || tensor._is_zerotensor()) return false;
  if (innermost == last(tensor)) return tensor.is_contiguous();
  const at::DimVector strides = dense_strides(tensor.sizes(), innermost);
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) != 1 && tensor.stride(dim) != strides[dim]) return false;
  }
  return true;
}

void check_operand(const at::Tensor& tensor, const char* name, int64_t least_rank) {
  TORCH_CHECK(tensor.defined() && tensor.is_cpu() && tensor.layout() == at::kStrided &&
                  !tensor.is_nested() && ops::is_computed(tensor.scalar_type()),
              "polytrace: ", name, " must be a strided CPU tensor of float32, bfloat16 or float16");
  TORCH_CHECK(tensor.dim() >= least_rank, "polytrace: ", name, " must have at least ", least_rank,
              " dimensions, but has sizes ", tensor.sizes());
  TORCH_CHECK(tensor.numel() > 0, "polytrace: ", name, " is empty, with sizes ", tensor.sizes());
}

at::DimVector with_last_size(const at::Tensor& tensor, int64_t size) {
  at::DimVector sizes(tensor.sizes());
  sizes.back() = size;
  return sizes;
}

at::Tensor with_dense_rows(const at::Tensor& tensor) {
  if (tensor.stride(-1) == 1 && !tensor.is_neg() && !tensor._is_zerotensor()) return tensor;
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  return dense_empty(tensor.sizes(), last(tensor), tensor.scalar_type()).copy_(tensor);
}

Source source_of(const at::Tensor& tensor) {
  const auto element = ops::element_of(tensor.scalar_type());
  TORCH_CHECK(element && tensor.is_cpu(), "polytrace: no kernel reads a ", tensor.toString());
  return {tensor.const_data_ptr(), *element};
}

Target target_of(const at::Tensor& tensor) {
  TORCH_CHECK(ops::is_computed(tensor.scalar_type()), "polytrace: no kernel writes a ",
              tensor.toString());
  return {tensor.mutable_data_ptr(), source_of(tensor).type};
}

Dense::Dense(const std::optional<at::Tensor>& tensor, const char* name, at::IntArrayRef sizes,
             int64_t innermost, at::ScalarType dtype) {
  if (!tensor.has_value() || !tensor->defined()) return;
  check_operand(*tensor, name, 0);
  TORCH_CHECK(tensor->sizes() == sizes, "polytrace: ", name, " must have sizes ", sizes,
              ", but has ", tensor->sizes());
  read(*tensor, innermost, dtype);
}

void Dense::read(const at::Tensor& tensor, int64_t innermost, at::ScalarType dtype) {
  const bool has_type = tensor.scalar_type() == dtype;
  const bool has_layout = is_dense(tensor, innermost);
  if (has_type && has_layout) {
    data_ = source_of(tensor);
    return;
  }
  copy_ = dense_empty(tensor.sizes(), innermost, dtype);
  data_ = source_of(copy_);
  const auto transpose = [&](int64_t matrices, int64_t rows) {
    cpu::transpose({source_of(tensor), matrices, rows, tensor.numel() / matrices / rows},
                   target_of(copy_));
  };
  if (has_layout && dtype == at::kFloat) {
    to_floats(source_of(tensor), tensor.numel(), copy_.mutable_data_ptr<float>());
  } else if (has_type && innermost == kChannels && is_dense(tensor, last(tensor))) {
    transpose(tensor.size(0), tensor.size(kChannels));
  } else if (has_type && innermost == last(tensor) && innermost > 0 &&
             is_dense(tensor, innermost - 1)) {
    transpose(tensor.numel() / tensor.size(-1) / tensor.size(-2), tensor.size(-1));
  } else {
    const at::AutoDispatchBelowADInplaceOrView no_autograd;
    copy_.copy_(tensor);
  }
}

}  // namespace polytrace::cpu::operators
