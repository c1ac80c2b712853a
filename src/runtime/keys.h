// The keys under which a call is looked up.
#pragma once

#include <string>

#include "ir/bytes.h"
#include "runtime/call.h"

namespace polytrace::runtime {

using ir::append_bytes;

struct Keys {
  Keys() = default;
  explicit Keys(const Signature& signature);

  std::string context;     // the state, the modes and the arguments, but no size
  std::string binding;     // the context, the sizes and the strides
  std::string branch_set;  // the state, the modes that a file keeps and all arguments but tensors
  std::vector<int64_t> sizes;
  uint64_t family = 0;  // a hash of the modes and the arguments, without sizes or numbers
  uint64_t call = 0;    // a hash of the whole call, without the state
  uint64_t exact = 0;   // a hash of `binding`, or 0 when the state is unknown
};

}  // namespace polytrace::runtime
