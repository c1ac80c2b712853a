// Makes a tensor answer questions about its sizes, layout and data as a proxy does, and keeps its
// identity, which `is_same` compares without a sign. TensorImpl leaves those questions to virtual
// functions, so it gets the table of a subclass without members for a while.
#pragma once

#include <atomic>
#include <thread>

#include "trace/proxy.h"

namespace polytrace::trace {

// Only the thread that makes it is deceived, outside operations and until the proxy's pass is over.
// Several threads may each have one on the same tensor.
class Disguise {
 public:
  // `proxy` carries the tensor, whose class must act as TensorImpl does.
  explicit Disguise(at::Tensor proxy);
  ~Disguise();
  Disguise(const Disguise&) = delete;
  Disguise& operator=(const Disguise&) = delete;

  // Any thread's.
  static bool is_on(const at::Tensor& tensor);
  // Null unless this thread has one on it.
  static Proxy* proxy_behind(const at::Tensor& tensor);
  // PyTorch does not resize a tensor that has sizes of its own, so a write needs them off.
  static void set_own_sizes(const at::Tensor& tensor, bool has_them);

  // Whether another thread has looked at the tensor, for the model or for ends of its own.
  bool was_shared() const { return was_shared_; }

 private:
  class Impl;

  Proxy& proxy() const { return static_cast<Proxy&>(*proxy_.unsafeGetTensorImpl()); }

  const at::Tensor proxy_;
  c10::TensorImpl* const tensor_ = proxy().real().unsafeGetTensorImpl();
  const std::thread::id thread_ = std::this_thread::get_id();
  const void* own_table_ = nullptr;
  std::atomic<bool> was_shared_ = false;
};

}  // namespace polytrace::trace
