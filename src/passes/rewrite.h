// A rewrite is a name, a pattern and a function that proposes the replacement.
//
// The function asks only whether the replacement computes the same. The editor decides whether the
// change is legal, and the backend whether it supports each fused operator in it.
#pragma once

#include <vector>

#include "ir/pattern.h"
#include "ops/backend.h"
#include "polytrace/options.h"

namespace polytrace::passes {

using namespace ir;

struct Context {
  const ops::Backend* backend;  // that of the root
  Precision precision;
  const std::vector<bool>& rounding_sensitive;  // for each value of the tape

  // Whether its first result is.
  bool is_rounding_sensitive(const Node& node) const;
};

// Most rewrites are worth making only where a backend takes the root's tensors.
enum class Scope : uint8_t { Backend, Anywhere };

struct Rewrite {
  std::string_view name;
  Pattern pattern;
  bool (*propose)(Match&, const Context&);
  Scope scope = Scope::Backend;
};
using Rewrites = std::vector<Rewrite>;

// The stages, in order. Within one, an earlier rewrite is tried first.
Rewrites canonicalizing();
Rewrites communicating();
Rewrites recognizing();
Rewrites recognizing_pairs();
Rewrites fusing_transformers();
Rewrites fusing();
Rewrites joining_pointwise();
Rewrites fusing_epilogues();
Rewrites laying_out();

// Turns `x += y` and `silu_(x)` on a private temporary into their pure forms, and counts them.
int make_functional(Program& program);

// Turns a blank tensor whose rows are filled side by side, as in `out[..., 0::2] = a` and
// `out[..., 1::2] = b`, into a `stack`, and counts them.
int stack_filled_sides(Program& program);

// For each value, whether its elements reach a comparison, a rounding, a divisor or the like one by
// one, with no layer or reduction in between.
std::vector<bool> find_rounding_sensitive(const Program& program);

inline constexpr std::string_view kNearestUpsamplings =
    "upsample_nearest2d upsample_nearest2d.vec _upsample_nearest_exact2d "
    "_upsample_nearest_exact2d.vec";
inline constexpr std::string_view kCasts =
    "to.dtype to.device to.dtype_layout to.other type_as _to_copy";

// Whether it is one of `kCasts`, and stays on its device.
bool is_cast(const Program& program, const Node& node);
// What was cast to float32 from 16 bits to make `tensor`, or else that itself.
Argument before_widening(Match& match, const Argument& tensor);
// The `dtype` of a fused operator.
c10::IValue type_unless_like(const Value& result, const Value& input);
// Contiguous, and like `model` but for the size of one dimension.
Metadata resized(Metadata model, int64_t dim, int64_t size);

}  // namespace polytrace::passes
