// What a replay changed outside itself, so that the model can run in its place exactly once.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <unordered_set>
#include <vector>

namespace polytrace::replay {

class Journal {
 public:
  struct Write {
    at::Tensor tensor;
    at::Tensor before;
  };

  void before_writing(const at::Tensor& tensor);
  void before_drawing(const at::Generator& generator);
  void undo();
  // Other ranks go on from here, so the call cannot start again.
  void make_final() { is_final_ = true; }
  bool is_final() const { return is_final_; }

  const std::vector<Write>& writes() const { return writes_; }

 private:
  struct Draw {
    at::Generator generator;
    at::Tensor state;
  };

  std::vector<Write> writes_;
  std::unordered_set<const c10::TensorImpl*> written_;  // those that `writes_` keeps alive
  std::vector<Draw> draws_;
  bool is_final_ = false;
};

}  // namespace polytrace::replay
