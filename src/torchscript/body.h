// One tape as the statements of a TorchScript function whose inputs are v0, v1, ...
#pragma once

#include <span>
#include <string>
#include <vector>

#include "trace/generalization.h"

namespace polytrace::torchscript {

// The tensors that the code holds, each once.
class Weights {
 public:
  // The source of the one numbered `n` is `before`, n, `after`.
  Weights(std::string before, std::string after);

  std::string of_state(const ir::Value& weight);
  std::string of_literal(const at::Tensor& tensor);
  const std::vector<at::Tensor>& tensors() const { return tensors_; }

  std::span<const at::Tensor> slots;  // of the method that is being written

 private:
  std::string source_of(size_t index) const;

  std::string before_;
  std::string after_;
  std::vector<at::Tensor> tensors_;
  std::vector<size_t> literals_;
};

// "v0.size(0)", "v0.size(1)", ...
std::vector<std::string> size_sources(const trace::Tape& tape);

// Statements that ask the model's questions about its masks again, and return the number and a
// description of the first that gets another answer. They are numbered from `passed`.
std::string questions_of(const trace::Tape& tape, const trace::Generalization& general,
                         size_t passed, Weights& weights);

// Returns the tape's `outputs`. Throws std::runtime_error for what TorchScript cannot do.
std::string body_of(const trace::Tape& tape, const trace::Generalization& general,
                    std::span<const size_t> outputs, Weights& weights);

}  // namespace polytrace::torchscript
