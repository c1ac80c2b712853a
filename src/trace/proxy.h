// A tensor with symbolic sizes and no data, standing in for one value of a tape.
#pragma once

#include <c10/core/TensorImpl.h>

#include <memory>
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

  void pin_everything() const;
};

class Proxy final : public c10::TensorImpl {
 public:
  Proxy(ValueId id, const Metadata& metadata, Shape shape, std::shared_ptr<MetadataReads> reads);

  // Null for an ordinary tensor.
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

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool allow_change) const override;
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool allow_change) const override;

 private:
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

  guards::Expr element_count() const;
  bool read_layout(LayoutRead::Question question, c10::MemoryFormat format) const;

  ValueId id_ = kNoValue;
  Metadata metadata_;
  Shape shape_;
  std::shared_ptr<MetadataReads> reads_;
  bool is_alias_ = false;
  mutable std::vector<c10::SymInt> sym_sizes_;  // made on first use: most are never asked for
};

}  // namespace polytrace::trace
