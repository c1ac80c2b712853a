#include "trace/disguise.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <typeinfo>
#include <utility>

#include "trace/interception.h"

namespace polytrace::trace {
namespace {

using Policy = c10::TensorImpl::SizesStridesPolicy;

std::mutex disguises_mutex;
std::vector<Disguise*> disguises;

// The Itanium ABI puts its address first in an object.
const void* table_of(const c10::TensorImpl& tensor) {
  const void* table = nullptr;
  std::memcpy(static_cast<void*>(&table), static_cast<const void*>(&tensor), sizeof table);
  return table;
}

void set_table(c10::TensorImpl& tensor, const void* table) {
  std::memcpy(static_cast<void*>(&tensor), static_cast<const void*>(&table), sizeof table);
}

}  // namespace

class Disguise::Impl final : public c10::TensorImpl {
 public:
  Impl() : TensorImpl(c10::DispatchKeySet(c10::DispatchKey::CPU), {}, c10::Device(c10::kCPU)) {}

  bool has_storage() const override {
    const Asked proxy(this);
    return proxy ? proxy->has_storage() : TensorImpl::has_storage();
  }
  const c10::Storage& storage() const override {
    const Asked proxy(this);
    return proxy ? proxy->storage() : TensorImpl::storage();
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allow_change) const override {
    const Asked proxy(this);
    return proxy ? proxy->shallow_copy_and_detach(version, allow_change)
                 : TensorImpl::shallow_copy_and_detach(version, allow_change);
  }
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allow_change) const override {
    return shallow_copy_and_detach(std::as_const(version), allow_change);
  }

 protected:
  c10::SymIntArrayRef sym_sizes_custom() const override {
    const Asked proxy(this);
    return proxy ? proxy->sym_sizes_custom() : TensorImpl::sym_sizes_custom();
  }
  c10::SymInt sym_numel_custom() const override {
    const Asked proxy(this);
    return proxy ? proxy->sym_numel_custom() : TensorImpl::sym_numel_custom();
  }
  c10::SymIntArrayRef sym_strides_custom() const override {
    const Asked proxy(this);
    return proxy ? proxy->sym_strides_custom() : TensorImpl::sym_strides_custom();
  }
  c10::SymInt sym_storage_offset_custom() const override {
    const Asked proxy(this);
    return proxy ? proxy->sym_storage_offset_custom() : TensorImpl::sym_storage_offset_custom();
  }
  c10::IntArrayRef sizes_custom() const override {
    const Asked proxy(this);
    return proxy ? proxy->sizes_custom() : TensorImpl::sizes_custom();
  }
  int64_t size_custom(int64_t dim) const override {
    const Asked proxy(this);
    return proxy ? proxy->size_custom(dim) : TensorImpl::size_custom(dim);
  }
  int64_t numel_custom() const override {
    const Asked proxy(this);
    return proxy ? proxy->numel_custom() : TensorImpl::numel_custom();
  }
  c10::IntArrayRef strides_custom() const override {
    const Asked proxy(this);
    return proxy ? proxy->strides_custom() : TensorImpl::strides_custom();
  }
  int64_t storage_offset_custom() const override {
    const Asked proxy(this);
    return proxy ? proxy->storage_offset_custom() : TensorImpl::storage_offset_custom();
  }
  c10::SymBool sym_is_contiguous_custom(c10::MemoryFormat format) const override {
    const Asked proxy(this);
    return proxy ? proxy->sym_is_contiguous_custom(format)
                 : TensorImpl::sym_is_contiguous_custom(format);
  }
  bool is_strides_like_custom(c10::MemoryFormat format) const override {
    const Asked proxy(this);
    return proxy ? proxy->is_strides_like_custom(format)
                 : TensorImpl::is_strides_like_custom(format);
  }
  c10::SymBool sym_is_non_overlapping_and_dense_custom() const override {
    const Asked proxy(this);
    return proxy ? proxy->sym_is_non_overlapping_and_dense_custom()
                 : TensorImpl::sym_is_non_overlapping_and_dense_custom();
  }

 private:
  // The proxy that is to answer, if any. What it asks of the tensor in turn gets a plain answer.
  class Asked {
   public:
    explicit Asked(const TensorImpl* tensor) {
      const std::scoped_lock lock(disguises_mutex);
      for (Disguise* disguise : disguises) {
        if (disguise->tensor_ != tensor || disguise->proxy().reads_->guards->is_over) continue;
        if (disguise->thread_ != std::this_thread::get_id()) {
          // A kernel's threads act for the operation.
          if (!at::in_parallel_region()) disguise->was_shared_ = true;
        } else if (!is_hidden_) {
          proxy_ = &disguise->proxy();
        }
      }
    }

    explicit operator bool() const { return proxy_ != nullptr; }
    const Proxy* operator->() const { return proxy_; }

   private:
    const bool is_hidden_ = Interception::hidden();
    const Interception::Pause pause_;
    const Proxy* proxy_ = nullptr;
  };
};

Disguise::Disguise(at::Tensor proxy) : proxy_(std::move(proxy)) {
  static_assert(sizeof(Impl) == sizeof(c10::TensorImpl));
  static const void* const kTable = table_of(*c10::make_intrusive<Impl>());
  const std::scoped_lock lock(disguises_mutex);
  const auto other = std::ranges::find(disguises, tensor_, &Disguise::tensor_);
  own_table_ = other != disguises.end() ? (*other)->own_table_ : table_of(*tensor_);
  disguises.push_back(this);
  set_table(*tensor_, kTable);
  tensor_->set_custom_sizes_strides(Policy::CustomSizes);
}

Disguise::~Disguise() {
  const std::scoped_lock lock(disguises_mutex);
  std::erase(disguises, this);
  if (std::ranges::count(disguises, tensor_, &Disguise::tensor_) != 0) return;
  tensor_->set_custom_sizes_strides(Policy::Default);
  set_table(*tensor_, own_table_);
}

bool Disguise::is_on(const at::Tensor& tensor) {
  const c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  return typeid(impl) == typeid(Impl);
}

Proxy* Disguise::proxy_behind(const at::Tensor& tensor) {
  if (!is_on(tensor)) return nullptr;
  const std::scoped_lock lock(disguises_mutex);
  const auto own = std::ranges::find_if(disguises, [&](const Disguise* disguise) {
    return disguise->tensor_ == tensor.unsafeGetTensorImpl() &&
           disguise->thread_ == std::this_thread::get_id();
  });
  return own == disguises.end() ? nullptr : &(*own)->proxy();
}

void Disguise::set_own_sizes(const at::Tensor& tensor, bool has_them) {
  const std::scoped_lock lock(disguises_mutex);
  if (!is_on(tensor)) return;
  tensor.unsafeGetTensorImpl()->set_custom_sizes_strides(has_them ? Policy::CustomSizes
                                                                  : Policy::Default);
}

}  // namespace polytrace::trace
