#include "trace/proxy.h"

#include <algorithm>
#include <typeinfo>
#include <utility>

#include "trace/disguise.h"

namespace polytrace::trace {
namespace {

using Question = LayoutRead::Question;

bool ask(const Metadata& metadata, Question question, c10::MemoryFormat format) {
  c10::TensorImpl layout(c10::DispatchKeySet(c10::DispatchKey::CPU),
                         caffe2::TypeMeta::Make<float>(), c10::Device(c10::kCPU));
  layout.set_sizes_and_strides(c10::IntArrayRef(metadata.sizes), metadata.strides);
  if (question == Question::IsContiguous) return layout.is_contiguous(format);
  if (question == Question::HasStridesLike) return layout.is_strides_like(format);
  return layout.is_non_overlapping_and_dense();
}

// Learns who asked from how the answer is read: `contiguous()` is content with a false no.
class ContiguityAnswer final : public c10::SymNodeImpl {
 public:
  explicit ContiguityAnswer(std::shared_ptr<MetadataReads> reads)
      : reads_(std::move(reads)), index_(reads_->layout_reads.size() - 1) {}

  bool is_bool() override { return true; }
  bool is_int() override { return false; }
  bool is_float() override { return false; }
  bool has_hint() override { return true; }
  bool bool_() override { return reads_->layout_reads[index_].answer; }
  bool guard_bool(const char* /*file*/, int64_t /*line*/) override { return bool_(); }
  bool guard_or_false(const char* /*file*/, int64_t /*line*/) override {
    reads_->layout_reads[index_].is_branch = false;
    return bool_();
  }

 private:
  std::shared_ptr<MetadataReads> reads_;
  size_t index_;
};

}  // namespace

bool LayoutRead::holds_for(const Metadata& metadata) const {
  return ask(metadata, question, format) == answer;
}

void MetadataReads::pin_everything() const {
  for (int symbol = 0; symbol < symbol_count; ++symbol) guards->pin(guards::Expr::symbol(symbol));
}

at::Tensor Proxy::make(ValueId id, const Metadata& metadata, Shape shape,
                       const std::shared_ptr<MetadataReads>& reads, const at::Tensor& real) {
  at::Tensor proxy = at::detail::make_tensor<Proxy>(id, metadata, std::move(shape), reads, real);
  if (real.defined()) reads->carriers.emplace_back(proxy.getIntrusivePtr());
  return proxy;
}

Proxy::Proxy(ValueId id, const Metadata& metadata, Shape shape,
             std::shared_ptr<MetadataReads> reads, at::Tensor real)
    : TensorImpl(metadata.keys, c10::scalarTypeToTypeMeta(metadata.dtype), metadata.device),
      reads_(std::move(reads)),
      real_(std::move(real)) {
  key_set_ = metadata.keys;
  version_counter_ = is_inference() ? c10::VariableVersion(c10::VariableVersion::DISABLED)
                                    : c10::VariableVersion(0);
  if (real_.defined()) {
    version_counter_ = real_.unsafeGetTensorImpl()->version_counter();
  } else {
    set_storage_access_should_throw();
    // Or `contiguous()` asks just as `is_contiguous()` does. No kernel takes such a tensor.
    has_symbolic_sizes_strides_ = true;
  }
  set_custom_sizes_strides(SizesStridesPolicy::CustomSizes);
  if (metadata.requires_grad) set_requires_grad(true);
  become(id, metadata, std::move(shape));
}

Proxy* Proxy::of(const at::Tensor& tensor) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (typeid(impl) != typeid(Proxy)) return Disguise::proxy_behind(tensor);
  auto& proxy = static_cast<Proxy&>(impl);
  return proxy.reads_ ? &proxy : nullptr;
}

void Proxy::settle() {
  const c10::TensorImpl* real = real_.unsafeGetTensorImpl();
  set_custom_sizes_strides(SizesStridesPolicy::Default);
  copy_tensor_metadata(real, this, real->version_counter(), /*allow_tensor_metadata_change=*/true);
  reads_.reset();
  real_.reset();
}

void Proxy::release_resources() {
  TensorImpl::release_resources();
  real_.reset();
  reads_.reset();
}

bool Proxy::is_watched() const {
  if (!reads_ || reads_->guards->is_over) return false;
  if (!real_.defined() || reads_->thread == std::this_thread::get_id()) return true;
  reads_->left_the_thread = true;
  return false;
}

void Proxy::note_data_read() const {
  if (!real_.defined()) return;
  real_.has_storage();  // it may be waiting to be asked
  if (is_watched()) reads_->on_data_read();
}

bool Proxy::has_storage() const {
  note_data_read();
  return TensorImpl::has_storage();
}

const c10::Storage& Proxy::storage() const {
  note_data_read();
  return TensorImpl::storage();
}

bool Proxy::has_free_sizes(const at::Tensor& tensor) {
  const Proxy* proxy = of(tensor);
  return proxy != nullptr && std::ranges::any_of(proxy->shape_, [&](const guards::Expr& size) {
           return !proxy->reads_->guards->substitute(size).as_int();
         });
}

void Proxy::become(ValueId id, const Metadata& metadata, Shape shape) {
  id_ = id;
  metadata_ = metadata;
  shape_ = std::move(shape);
  sym_sizes_.clear();
  // Some of TensorImpl's inline members read the rank and the element count directly.
  sizes_and_strides_.set_sizes(metadata.sizes);
  numel_ = c10::multiply_integers(metadata.sizes);
  if (!real_.defined()) return;
  copy_tensor_metadata(real_.unsafeGetTensorImpl(), this, version_counter_,
                       /*allow_tensor_metadata_change=*/true);
}

c10::intrusive_ptr<c10::TensorImpl> Proxy::shallow_copy_and_detach(
    const c10::VariableVersion& version, bool allow_change) const {
  if (!reads_) return TensorImpl::shallow_copy_and_detach(version, allow_change);
  at::Tensor real;
  if (real_.defined())
    real = at::Tensor(real_.unsafeGetTensorImpl()->shallow_copy_and_detach(version, allow_change));
  if (!is_watched()) return real.getIntrusivePtr();
  Metadata detached = metadata_;
  detached.requires_grad = false;
  const at::Tensor alias = make(id_, detached, shape_, reads_, real);
  of(alias)->is_alias_ = true;
  return alias.getIntrusivePtr();
}

c10::intrusive_ptr<c10::TensorImpl> Proxy::shallow_copy_and_detach(c10::VariableVersion&& version,
                                                                   bool allow_change) const {
  return shallow_copy_and_detach(std::as_const(version), allow_change);
}

c10::SymIntArrayRef Proxy::sym_sizes_custom() const {
  if (!is_watched()) return sym_sizes_default();
  if (sym_sizes_.size() != shape_.size()) {
    for (const guards::Expr& size : shape_) {
      sym_sizes_.push_back(to_sym_int(reads_->guards->substitute(size), reads_->guards));
    }
  }
  return sym_sizes_;
}

guards::Expr Proxy::element_count() const {
  guards::Expr count = 1;
  for (const guards::Expr& size : shape_) count = count * size;
  return reads_->guards->substitute(count);
}

c10::SymInt Proxy::sym_numel_custom() const {
  return is_watched() ? to_sym_int(element_count(), reads_->guards) : numel_;
}

int64_t Proxy::numel_custom() const {
  return is_watched() ? std::get<int64_t>(reads_->guards->pin(element_count())) : numel_;
}

c10::IntArrayRef Proxy::sizes_custom() const {
  if (!is_watched()) return sizes_default();
  for (const guards::Expr& size : shape_) reads_->guards->pin(size);
  return metadata_.sizes;
}

int64_t Proxy::size_custom(int64_t dim) const {
  const int64_t index = c10::maybe_wrap_dim(dim, metadata_.rank(), /*wrap_scalar=*/false);
  if (is_watched()) reads_->guards->pin(shape_[index]);
  return metadata_.sizes[index];
}

int64_t Proxy::dim_custom() const { return metadata_.rank(); }

c10::IntArrayRef Proxy::strides_custom() const {
  if (!is_watched()) return strides_default();
  reads_->pin_everything();
  reads_->read_strides = true;
  return metadata_.strides;
}

c10::SymIntArrayRef Proxy::sym_strides_custom() const {
  return c10::fromIntArrayRefKnownNonNegative(strides_custom());
}

int64_t Proxy::storage_offset_custom() const {
  TORCH_CHECK(has_storage(), "a storage offset is not guarded");
  return storage_offset_;
}

c10::SymInt Proxy::sym_storage_offset_custom() const { return storage_offset_custom(); }

c10::SymBool Proxy::sym_is_contiguous_custom(c10::MemoryFormat format) const {
  const bool answer = read_layout(Question::IsContiguous, format);
  if (real_.defined()) return answer;
  return c10::SymBool(c10::SymNode(c10::make_intrusive<ContiguityAnswer>(reads_)));
}

bool Proxy::is_strides_like_custom(c10::MemoryFormat format) const {
  return read_layout(Question::HasStridesLike, format);
}

c10::SymBool Proxy::sym_is_non_overlapping_and_dense_custom() const {
  return read_layout(Question::IsDense, c10::MemoryFormat::Contiguous);
}

// A side of 1 fits any layout, so a yes may turn on the sides that are 1 and a no on the others.
// The guards cover that; a replay at a new size checks the answer itself for the rest.
bool Proxy::read_layout(Question question, c10::MemoryFormat format) const {
  const bool answer = ask(metadata_, question, format);
  if (!is_watched()) return answer;
  for (size_t dim = 0; dim < shape_.size(); ++dim) {
    if ((metadata_.sizes[dim] == 1) == answer) reads_->guards->decide(eq(shape_[dim], 1));
  }
  reads_->layout_reads.push_back({id_, question, format, answer});
  return answer;
}

}  // namespace polytrace::trace
