#include "runtime/keys.h"

#include "graph/hasher.h"
#include "trace/autocast_cache.h"
#include "trace/refusal.h"

namespace polytrace::runtime {
namespace {

// Models ask whether a tensor is contiguous, so guards do not carry over between these.
char layout_class(const at::Tensor& tensor) {
  if (tensor.is_contiguous()) return 'c';
  return tensor.is_contiguous(at::MemoryFormat::ChannelsLast) ? 'l' : 's';
}

}  // namespace

Keys::Keys(const Signature& signature) : sizes(signature.inputs.sizes()) {
  const std::vector<at::Tensor>& tensors = signature.inputs.tensors;
  std::string geometry;
  append_bytes(context, ir::Modes::current());
  append_bytes(context, trace::AutocastBlock::current());
  for (const at::Tensor& tensor : tensors) {
    if (const char* kind = ir::unsupported_kind(tensor)) {
      throw trace::Refused(trace::Reason::UnsupportedTensor, kind);
    }
    size_t first_alias = 0;
    while (!tensors[first_alias].is_alias_of(tensor)) ++first_alias;
    append_bytes(context, first_alias);
    append_bytes(context, tensor.key_set().raw_repr());
    append_bytes(context, tensor.scalar_type());
    append_bytes(context, tensor.device().index());
    append_bytes(context, tensor.requires_grad());
    append_bytes(context, tensor.dim());
    context += layout_class(tensor);
    for (const int64_t size : tensor.sizes()) append_bytes(geometry, size);
    for (const int64_t stride : tensor.strides()) append_bytes(geometry, stride);
  }
  for (const at::Generator& generator : signature.inputs.generators) {
    append_bytes(context, generator.device().type());
    append_bytes(context, generator.device().index());
  }
  family = graph::hash_bytes(context) ^ signature.family;
  call = graph::hash_bytes(signature.key + geometry) ^ family;
  append_bytes(context, context.size());
  append_bytes(context, signature.state);
  append_bytes(context, signature.key.size());
  context += signature.key;
  binding = context + geometry;
  ir::Modes modes = ir::Modes::current();
  modes.grad = modes.inference = false;
  append_bytes(branch_set, modes);
  append_bytes(branch_set, signature.state);
  branch_set += signature.key;
  exact = signature.state == kUnknownState ? 0 : graph::hash_bytes(binding);
}

}  // namespace polytrace::runtime
