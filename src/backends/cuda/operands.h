#pragma once

#include <ATen/ops/empty.h>

#include "backends/cuda/driver.h"
#include "ops/element_of.h"

namespace polytrace::cuda {

using MaybeTensor = std::optional<at::Tensor>;

inline Element element_in(const at::Tensor& tensor) {
  const auto element = ops::element_of(tensor.scalar_type());
  TORCH_CHECK(element, "polytrace: no CUDA kernel reads a ", tensor.toString());
  return *element;
}

// Keeps the dense forms of one operator's arguments alive, and finds how wide its loads may be.
class Operands {
 public:
  Operands(const at::Tensor& model, int64_t width)
      : options_(model.options()),
        driver_(driver_for(model.device())),
        pack_(kPackBytes / static_cast<int>(model.element_size())) {
    const at::ScalarType dtype = model.scalar_type();
    TORCH_CHECK(driver_ != nullptr && model.numel() > 0 && ops::is_computed(dtype),
                "polytrace: no CUDA kernel takes a ", model.toString(), model.sizes());
    element_ = element_in(model);
    if (width % pack_ != 0) pack_ = 1;
  }

  // Null if it is absent.
  const void* read(const MaybeTensor& tensor, at::IntArrayRef sizes) {
    if (!tensor || !tensor->defined()) return nullptr;
    TORCH_CHECK(tensor->sizes() == sizes && tensor->dtype() == options_.dtype() &&
                    tensor->device() == options_.device(),
                "polytrace: expected sizes ", sizes, " and ", options_, ", but got a ",
                tensor->toString(), tensor->sizes());
    const void* data = held_.emplace_back(tensor->contiguous()).const_data_ptr();
    if (reinterpret_cast<uintptr_t>(data) % kPackBytes != 0) pack_ = 1;
    return data;
  }
  const void* read(const at::Tensor& tensor) { return read(tensor, tensor.sizes()); }

  // In place, in any type. A pack must not straddle rows that start at these strides.
  Operand read_any(const at::Tensor& tensor, at::IntArrayRef row_strides = {}) {
    TORCH_CHECK(tensor.device() == options_.device(), "polytrace: expected a tensor on ",
                options_.device(), ", but got one on ", tensor.device());
    const void* data = held_.emplace_back(tensor).const_data_ptr();
    if (reinterpret_cast<uintptr_t>(data) % kPackBytes != 0) pack_ = 1;
    for (const int64_t stride : row_strides) {
      if (stride % pack_ != 0) pack_ = 1;
    }
    return {data, element_in(tensor)};
  }
  void read_singly() { pack_ = 1; }

  // `sample` is [batch or 1, channels, 1, 1].
  Biases read_biases(const MaybeTensor& channel, const MaybeTensor& sample, int64_t batch,
                     int64_t channels) {
    const bool shared = !sample || sample->size(0) == 1;
    return {read(channel, {channels}), read(sample, {shared ? 1 : batch, channels, 1, 1}),
            shared ? 0 : channels};
  }

  // Valid once everything has been read.
  int pack() const { return pack_; }

  at::Tensor make(at::IntArrayRef sizes) const { return at::empty(sizes, options_); }
  at::Tensor make(at::IntArrayRef sizes, at::ScalarType dtype) const {
    return at::empty(sizes, options_.dtype(dtype));
  }

  template <class Kernel>
  void launch(const Kernel& kernel) const {
    driver_->launch(options_.device(), {element_, kernel});
  }

 private:
  at::TensorOptions options_;
  Driver* driver_;
  int pack_;
  Element element_ = Element::kFloat32;
  c10::SmallVector<at::Tensor, 6> held_;
};

}  // namespace polytrace::cuda
