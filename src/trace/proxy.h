// A tensor with symbolic sizes, in the place of one value of a tape. It has no data, unless it
// carries a real tensor, and then it is an ordinary one for other threads and after its pass.
#pragma once

#include <c10/core/TensorImpl.h>

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "rules/shape_rules.h"
#include "trace/symbolic_number.h"
#include "trace/tape.h"

namespace polytrace::trace {

// A question about a value's layout that the model asked, and the answer it got.
struct LayoutRead {
  enum class Question : uint8_t { IsContiguous, HasStridesLike, IsDense };

  ValueId value;
  Question question;
  c10::MemoryFormat format;
  bool answer;
  bool is_branch = true;  // as opposed to `contiguous()` seeing whether it has anything to do

  bool holds_for(const Metadata& metadata) const;
};

// What the proxies of one pass have been asked.
struct MetadataReads {
  SharedGuards guards;
  int symbol_count = 0;
  std::vector<LayoutRead> layout_reads;
  bool read_strides = false;

  // Of proxies with data.
  std::vector<WeakTensor> carriers;
  std::function<void()> on_data_read;
  std::thread::id thread = std::this_thread::get_id();
  std::atomic<bool> left_the_thread = false;

  void pin_everything() const;
};

class Proxy final : public c10::TensorImpl {
 public:
  // `real` may be undefined.
  static at::Tensor make(ValueId id, const Metadata& metadata, Shape shape,
                         const std::shared_ptr<MetadataReads>& reads, const at::Tensor& real);
  Proxy(ValueId id, const Metadata& metadata, Shape shape, std::shared_ptr<MetadataReads> reads,
        at::Tensor real);

  // Null for an ordinary tensor, unless it is in a Disguise.
  static Proxy* of(const at::Tensor& tensor);

  // Whether the tensor is a proxy with a size that is not pinned.
  static bool has_free_sizes(const at::Tensor& tensor);

  ValueId id() const { return id_; }
  const Shape& shape() const { return shape_; }
  bool belongs_to(const MetadataReads& reads) const { return reads_.get() == &reads; }
  // Whether it came from another proxy's `.data`, whose id it carries.
  bool is_alias() const { return is_alias_; }
  // Follows an operation that reshapes it in place.
  void become(ValueId id, const Metadata& metadata, Shape shape);
  const at::Tensor& real() const { return real_; }
  // Makes it an ordinary tensor over the real one's memory.
  void settle();

  bool has_storage() const override;
  const c10::Storage& storage() const override;
  void release_resources() override;

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allow_change) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allow_change) const override;

 private:
  friend class Disguise;

  c10::SymIntArrayRef sym_sizes_custom() const override;
  c10::SymInt sym_numel_custom() const override;
  c10::SymIntArrayRef sym_strides_custom() const override;
  c10::SymInt sym_storage_offset_custom() const override;
  c10::IntArrayRef sizes_custom() const override;
  int64_t size_custom(int64_t dim) const override;
  int64_t numel_custom() const override;
  c10::IntArrayRef strides_custom() const override;
  int64_t storage_offset_custom() const override;
  int64_t dim_custom() const override;
  c10::SymBool sym_is_contiguous_custom(c10::MemoryFormat format) const override;
  bool is_strides_like_custom(c10::MemoryFormat format) const override;
  c10::SymBool sym_is_non_overlapping_and_dense_custom() const override;

  // Whether the one who asks is the model's code, during the pass.
  bool is_watched() const;
  void note_data_read() const;
  guards::Expr element_count() const;
  bool read_layout(LayoutRead::Question question, c10::MemoryFormat format) const;

  ValueId id_ = kNoValue;
  Metadata metadata_;
  Shape shape_;
  std::shared_ptr<MetadataReads> reads_;
  at::Tensor real_;
  bool is_alias_ = false;
  mutable std::vector<c10::SymInt> sym_sizes_;  // made on first use: most are never asked for
};

}  // namespace polytrace::trace
