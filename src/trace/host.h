// What the tracer asks of the language that the model is written in.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <string>

namespace polytrace::trace {

class Host {
 public:
  // Runs `work`, which needs nothing of the language's own, without the language's lock.
  using Detach = void (*)(c10::function_ref<void()> work);

  virtual ~Host() = default;

  // The model's line that is running now, as "file.py:12".
  virtual std::string locate() = 0;
  // Whether the guarded state holds this tensor's memory, or this generator.
  virtual bool may_hold(const at::Tensor& tensor) = 0;
  virtual bool may_hold(const at::Generator& generator) = 0;
  // The position among the call's weights of the slot that holds this very tensor, or -1.
  virtual int32_t slot_of(const at::Tensor& /*tensor*/) { return -1; }
  // A tape holds this tensor itself, so the state must keep its memory from now on.
  virtual void pin(const at::Tensor& /*tensor*/) {}
  // The symbolic number that a wrapped-number tensor stands for, or null.
  virtual c10::SymNode symbol_behind(const at::Tensor& /*wrapped_number*/) { return {}; }
  // The node itself, or the one inside if the language has put a layer of its own around it.
  virtual c10::SymNode unwrap(c10::SymNode node) { return node; }
  // Throws if the user has asked for the call to end. Called without the language's lock.
  virtual void check_interrupt() {}
  // It may be used on any thread, and after the call.
  virtual Detach detach() const {
    return [](c10::function_ref<void()> work) { work(); };
  }
  // Whether the model's code can write to any tensor's memory without a sign.
  virtual bool has_pointers() const { return false; }
  // Whether it may well change or free this one's so, as opposed to leaving a weight alone.
  virtual bool is_exposed(const at::Tensor& tensor) { return !tensor.storage().resizable(); }
};

}  // namespace polytrace::trace
