#include "torchscript/layouts.h"

#include <algorithm>
#include <iterator>

namespace polytrace::torchscript {
namespace {

using trace::LayoutRead;
using Question = LayoutRead::Question;

bool branches_on_layouts(const trace::Generalization& general) {
  return std::ranges::any_of(general.layout_reads, &LayoutRead::is_branch);
}

const char* name_of_question(Question question) {
  if (question == Question::IsContiguous) return "is_contiguous";
  return question == Question::HasStridesLike ? "is_strides_like_format"
                                              : "is_non_overlapping_and_dense";
}

const char* argument_for(c10::MemoryFormat format) {
  if (format == c10::MemoryFormat::ChannelsLast) return "memory_format=torch.channels_last";
  return format == c10::MemoryFormat::ChannelsLast3d ? "memory_format=torch.channels_last_3d" : "";
}

}  // namespace

// A copy takes its tensor's place in every later use, and so gives other tensors layouts that they
// do not have in eager. A model that branches on layouts therefore gets none.
std::vector<LayoutRead> required_layouts(const trace::Generalization& general) {
  std::vector<LayoutRead> required;
  if (!branches_on_layouts(general)) return required;
  std::ranges::copy_if(general.layout_reads, std::back_inserter(required),
                       [](const LayoutRead& read) { return read.is_branch || read.answer; });
  return required;
}

std::vector<LayoutRead> assumed_layouts(const trace::Generalization& general) {
  std::vector<LayoutRead> assumed;
  if (branches_on_layouts(general)) return assumed;
  std::ranges::copy_if(general.layout_reads, std::back_inserter(assumed), &LayoutRead::answer);
  return assumed;
}

std::string layout_condition(const LayoutRead& read, const std::string& tensor) {
  const std::string format = read.question == Question::IsDense
                                 ? ""
                                 : c10::str(", memory_format=", static_cast<int>(read.format));
  return c10::str(read.answer ? "(" : "(not ", "ops_aten.", name_of_question(read.question), "(",
                  tensor, format, "))");
}

std::string layout_wording(const LayoutRead& read, const std::string& tensor) {
  return c10::str(read.answer ? "" : "not ", tensor, ".", name_of_question(read.question), "(",
                  argument_for(read.format), ")");
}

}  // namespace polytrace::torchscript
