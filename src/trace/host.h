// What the tracer asks of the language that the model is written in.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <string>

namespace polytrace::trace {

class Host {
 public:
  virtual ~Host() = default;

  // The model's line that is running now, as "file.py:12".
  virtual std::string locate() = 0;
  // Whether the guarded state holds this tensor's memory, or this generator.
  virtual bool may_hold(const at::Tensor& tensor) = 0;
  virtual bool may_hold(const at::Generator& generator) = 0;
  // The symbolic number that a wrapped-number tensor stands for, or null.
  virtual c10::SymNode symbol_behind(const at::Tensor& /*wrapped_number*/) { return {}; }
  // The node itself, or the one inside if the language has put a layer of its own around it.
  virtual c10::SymNode unwrap(c10::SymNode node) { return node; }
  // Throws if the user has asked for the call to end. Called without the language's lock.
  virtual void check_interrupt() {}
};

}  // namespace polytrace::trace
