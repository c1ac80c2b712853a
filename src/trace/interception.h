// Hands every operation that a thread dispatches to one object, above autograd and autocast.
#pragma once

#include <ATen/core/stack.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace c10 {
class OperatorHandle;
}

namespace polytrace::trace {

class Interceptor {
 public:
  virtual ~Interceptor() = default;
  // Replaces the arguments on top of `stack` with the results. What it dispatches is not seen.
  virtual void on_operation(const c10::OperatorHandle& op, torch::jit::Stack& stack) = 0;
  // A tensor's value is read where PyTorch hides operations, as in `torch.tensor([t, t])`.
  virtual void on_hidden_read() = 0;
  // Code that is not watched may be about to write to a tensor.
  virtual void on_unseen_write() {}
  // The run goes on, and nothing more is seen.
  virtual void on_abandon() {}
  // The run is over, and nothing more is seen.
  virtual void on_end() noexcept {}
};

class Interception {
 public:
  struct Pause {
    Pause() { pause(); }
    ~Pause() { resume(); }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
  };

  explicit Interception(Interceptor& interceptor);
  ~Interception();
  Interception(const Interception&) = delete;
  Interception& operator=(const Interception&) = delete;

  // Throws Refused if this thread's operations cannot be seen.
  static void check_possible();
  // Those of which one is borrowed.
  static c10::DispatchKeySet keys();
  // Whether this thread is being watched or generalized.
  static bool active();
  // Whether what this thread runs now is hidden: part of an operation, or paused.
  static bool hidden();
  // Calls nest. For code that is not the model's, such as an import.
  static void pause();
  static void resume();
  static void expect_unseen_write();
  // Takes the dispatch key away from a run whose tape is of no use. Higher-order operators fail on
  // a key that they do not know, and torch.compile would guard on it.
  static void abandon();

 private:
  c10::impl::IncludeDispatchKeyGuard key_;
  bool outer_optimize_;
};

}  // namespace polytrace::trace
