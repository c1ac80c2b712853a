// What a replay changed outside itself, so that the model can run in its place exactly once.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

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

  const std::vector<Write>& writes() const { return writes_; }

 private:
  struct Draw {
    at::Generator generator;
    at::Tensor state;
  };

  std::vector<Write> writes_;
  std::vector<Draw> draws_;
};

}  // namespace polytrace::replay
