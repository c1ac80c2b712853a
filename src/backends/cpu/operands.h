// Checks the operators' tensors, and lays them out for the kernels.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

#include "backends/cpu/elements.h"

namespace polytrace::cpu::operators {

// A dense layout is contiguous but for one dimension, which is moved innermost.
inline constexpr int64_t kChannels = 1;
inline int64_t last(const at::Tensor& tensor) { return tensor.dim() - 1; }

at::DimVector dense_strides(at::IntArrayRef sizes, int64_t innermost);
at::Tensor dense_empty(at::IntArrayRef sizes, int64_t innermost, at::ScalarType dtype);
bool is_dense(const at::Tensor& tensor, int64_t innermost);
at::DimVector with_last_size(const at::Tensor& tensor, int64_t size);
// In place if its last dimension is dense, and otherwise a copy.
at::Tensor with_dense_rows(const at::Tensor& tensor);

// Demands floats of 32 or 16 bits.
void check_operand(const at::Tensor& tensor, const char* name, int64_t least_rank);

Source source_of(const at::Tensor& tensor);
Target target_of(const at::Tensor& tensor);

// A tensor's values in a dense layout: in place if they are so already, and otherwise a copy.
class Dense {
 public:
  Dense(const at::Tensor& tensor, int64_t innermost) {
    read(tensor, innermost, tensor.scalar_type());
  }
  // An optional operand, which must have the given sizes and is converted to the given type.
  Dense(const std::optional<at::Tensor>& tensor, const char* name, at::IntArrayRef sizes,
        int64_t innermost, at::ScalarType dtype = at::kFloat);

  [[nodiscard]] Source data() const { return data_; }
  [[nodiscard]] const float* floats() const { return data_.as<float>(); }

 private:
  void read(const at::Tensor& tensor, int64_t innermost, at::ScalarType dtype);

  at::Tensor copy_;
  Source data_;
};

}  // namespace polytrace::cpu::operators
